"""What a patch declares, and the states it can be in."""

from abc import ABC, abstractmethod
from enum import Enum
from types import ModuleType
from typing import NamedTuple

from vllm_accel.compat.configs import Speculation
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


class Status(NamedTuple):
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
    removable: str
    """Completes "It can be removed when ..."."""
    optional = False
    """True if a configuration that asks for it may yet serve without it.

    Declined, it then draws a warning and not a refusal. Nor does it enter the compile-cache key.
    """
    observes = False
    """True keeps it on in report mode, where it must change nothing."""
    why_not_needed = "this release does not have the fault"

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

    @abstractmethod
    def required_by(self, speculation: Speculation) -> bool:
        """Whether this configuration asks for the patch, on a release that has the fault."""
