"""Keeps a fault of ours from stopping a server that stock vLLM would run.

Every call from vLLM into vllm-accel passes through `wrap`. A part of the plugin that raises is
switched off for the rest of the process, and vLLM goes on without it.
"""

from collections.abc import Callable
from traceback import walk_tb
from typing import Any, TypeVar

from vllm_accel.findings import Refused
from vllm_accel.log import get_logger

logger = get_logger(__name__)
Result = TypeVar("Result")

failures: dict[str, str] = {}
"""The error of each part that has failed in this process. A patch goes by its name."""
listener: Callable[[], None] | None = None
"""Hears of each part that is lost, and raises Refused if the output would now be wrong."""


def wrap(
    part: str, wrapper: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a function that calls `wrapper(original, *args, **kwargs)`, or else `original`.

    A refusal passes, and so does an error of `original`. After any other error the caller gets
    what `original` returns, and `original` is not called twice for that.
    """

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if part in failures:
            return original(*args, **kwargs)
        upstream = _Upstream(original)
        try:
            return wrapper(upstream, *args, **kwargs)
        except Refused:
            raise
        except Exception as error:
            if error in upstream.errors:
                raise
            _switch_off(part, error)
        if upstream.results:
            return upstream.results[0]
        if upstream.errors:
            raise upstream.errors[0]
        return original(*args, **kwargs)

    return guarded


def attempt(part: str, step: Callable[[], Result]) -> Result | None:
    """Run a step that has no counterpart in vLLM. Return None if it fails."""
    return wrap(part, lambda _: step(), lambda: None)()


def notify() -> None:
    """Tell the listener that a part is lost."""
    try:
        if listener:
            listener()
    except Refused:
        raise
    except Exception:
        logger.debug("The loss of a patch could not be judged.", exc_info=True)


def explanation(part: str) -> str:
    """Say what has failed, what follows from that, and how to report it."""
    return (
        f"A part of vllm-accel has failed and is now off: {part} ({failures[part]}). vLLM goes on "
        "without it. Please report this with the output of vllm-accel doctor. "
        "VLLM_LOGGING_LEVEL=DEBUG logs the traceback."
    )


class _Upstream:
    """Calls upstream's function, and remembers how that went."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.results: list[Any] = []
        self.errors: list[Exception] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.results.append(self._function(*args, **kwargs))
        except Exception as error:
            self.errors.append(error)
            raise
        return self.results[-1]


def _switch_off(part: str, error: Exception) -> None:
    # Only the type and the place are shown: an error's text may quote a user's secret.
    *_, (frame, line) = walk_tb(error.__traceback__)
    missing = f" for {name}" if (name := getattr(error, "name", None)) else ""
    cause = f"{type(error).__name__}{missing} in {frame.f_globals.get('__name__')}, line {line}"
    # One changed field of vLLM's can fail several parts, and deserves one warning.
    log = logger.info if cause in failures.values() else logger.warning
    failures[part] = cause
    try:
        notify()
    except Refused:
        del failures[part]  # Whoever catches the refusal must not be served without the fix.
        raise
    log("%s", explanation(part))
    logger.debug("The fault in %s:", part, exc_info=error)
