"""What a stage of start-up has to tell the user. `plan/policy.py` acts on it."""

from dataclasses import dataclass
from enum import Enum
from functools import partial


class Severity(str, Enum):
    REFUSAL = "refusal"
    WARNING = "warning"
    NOTE = "note"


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
    """This configuration is certain to fail."""


refusal = partial(Finding, Severity.REFUSAL)
warning = partial(Finding, Severity.WARNING)
note = partial(Finding, Severity.NOTE)
