"""What start-up has to tell the user. `plan/policy.py` raises or logs it."""

from dataclasses import dataclass
from enum import Enum
from functools import partial


class Severity(str, Enum):
    REFUSAL = "refusal"
    WARNING = "warning"
    NOTE = "note"


class Consequence(str, Enum):
    """What a fault of upstream's does to a server."""

    WRONG_OUTPUT = "wrong output"
    CRASH = "a crash"
    LESS_SPEED = "less speed"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    id: str
    """Stays the same from one release to the next."""
    message: str
    """The cause with its numbers, and the way out."""
    unconfirmed: bool = False
    """A refusal that rests on a prediction. A server leaves the last word to the real thing."""


class Refused(ValueError):
    """This configuration is certain to fail, or to give wrong output."""


refusal = partial(Finding, Severity.REFUSAL)
warning = partial(Finding, Severity.WARNING)
note = partial(Finding, Severity.NOTE)
