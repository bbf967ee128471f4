"""Other libraries' errors, shortened for our own one-line messages."""


def first_line(error: BaseException) -> str:
    """pydantic's own first line only counts the errors, so its first error is given instead."""
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        text = error.errors()[0]["msg"].removeprefix("Value error, ")
    else:
        text = str(error)
    return next(iter(text.strip().splitlines()), "") or type(error).__name__
