"""Other libraries' errors, shortened for one-line messages and without the input they repeat."""


def first_line(error: BaseException) -> str:
    return next(iter(_text(error).strip().splitlines()), "") or type(error).__name__


def one_line(error: BaseException) -> str:
    return " ".join(_text(error).split()) or type(error).__name__


def _text(error: BaseException) -> str:
    from pydantic import ValidationError
    from yaml import YAMLError

    if isinstance(error, YAMLError):
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        return f"not valid YAML{place}"
    if not isinstance(error, ValidationError):
        return str(error)
    parts = ((*item["loc"], item["msg"].removeprefix("Value error, ")) for item in error.errors())
    return "; ".join(": ".join(map(str, part)) for part in parts)
