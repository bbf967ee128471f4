"""What a patch declares, and the states it can be in."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum
from types import ModuleType
from typing import Any

from vllm_accel.patching.edits import Edits


class Misfit(Exception):
    """Upstream's code is not what the patch was written for."""


class State(Enum):
    APPLIED = "applied"
    WAITING = "waiting"
    NOT_NEEDED = "not needed"
    DECLINED = "declined"
    DISPLACED = "displaced"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Status:
    state: State
    reason: str


class Patch(ABC):
    """One change to upstream. The first paragraph of a subclass's docstring says why it exists.

    Every vLLM process imports every patch, so a patch imports torch and vLLM only in functions.
    """

    module: str
    """Applied once this module has been imported, whether before or after the plugin loads."""
    touches: tuple[str, ...]
    tested_on: tuple[str, ...]
    """Release lines, such as "0.18"."""
    upstream: str
    """Where upstream tracks or fixed the matter."""
    observes = False
    """True keeps it on under VLLM_ACCEL_MODE=report, where it must only log."""

    @property
    def name(self) -> str:
        """Its file's name, with hyphens."""
        return type(self).__module__.rpartition(".")[2].replace("_", "-")

    @property
    def why(self) -> str:
        return " ".join((self.__doc__ or "").partition("\n\n")[0].split())

    def needed(self, module: ModuleType) -> bool:
        """False where upstream's code shows that it has the fix."""
        return True

    @abstractmethod
    def apply(self, module: ModuleType, edits: Edits) -> None:
        """Probe, then change things through `edits` alone. Any exception declines the patch."""

    def required_by(self, speculative: Any) -> bool:
        """Whether this SpeculativeConfig cannot work without the patch.

        If so the patch enters the compile-cache key, and stops start-up when it is declined.
        """
        return False
