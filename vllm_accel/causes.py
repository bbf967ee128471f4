"""Other libraries' errors, shortened for our own one-line messages."""


def first_line(error: BaseException) -> str:
    return next(iter(_text(error).strip().splitlines()), "") or type(error).__name__


def one_line(error: BaseException) -> str:
    return " ".join(_text(error).split()) or type(error).__name__


def _text(error: BaseException) -> str:
    """pydantic's own text begins with a count of the errors, and repeats all of its input."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    parts = ((*each["loc"], each["msg"].removeprefix("Value error, ")) for each in error.errors())
    return "; ".join(": ".join(map(str, part)) for part in parts)
