"""The three kinds of patch, what each declares, and the states it can be in."""

import functools
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import ClassVar, NamedTuple

from vllm_accel.compat.configs import Setup, Speculation
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.findings import Consequence
from vllm_accel.patching import probes
from vllm_accel.patching.edits import Edits, Wrapper


class PatchState(Enum):
    APPLIED = "applied"
    WAITING = "waiting"
    NOT_NEEDED = "not needed"
    DECLINED = "declined"
    DISPLACED = "displaced"
    DISABLED = "disabled"
    FAILED = "failed"


class PatchStatus(NamedTuple):
    state: PatchState
    reason: str


def wraps(target: str, *parameters: str, in_place: bool = False) -> Callable[[Wrapper], Wrapper]:
    """Mark a patch's method as the wrapper of `target`, such as `Worker.load_model`.

    The target must take these parameters. `in_place` is for a function that other modules have
    imported by name.
    """

    def mark(method: Wrapper) -> Wrapper:
        vars(method)["wraps"] = target, parameters, in_place
        return method

    return mark


class Patch:
    """One change to upstream. The first paragraph of a subclass's docstring says why it exists.

    Every vLLM process imports every patch, so a patch imports torch and vLLM only in functions.
    """

    kind: ClassVar[str]
    module: str
    """The patch is applied once this module is imported, before or after the plugin loads."""
    upstream: str
    """Where upstream tracks or fixed the matter."""
    releases: Span = EVERY_RELEASE
    """The releases that need it, and so when it can go. `needed` decides in a running process."""
    in_report_mode = False
    """Whether it stays on in report mode, where it must change nothing."""
    why_not_needed = "this release does not have the fault"

    @property
    def name(self) -> str:
        """Its file's name, with hyphens."""
        return type(self).__module__.rpartition(".")[2].replace("_", "-")

    @property
    def why(self) -> str:
        return " ".join((self.__doc__ or "").partition("\n\n")[0].split())

    @property
    def is_listed(self) -> bool:
        """Whether a plan names it, which also puts it into the compile-cache key."""
        return False

    def needed(self, module: ModuleType) -> bool:
        """Return False where upstream's code shows that it has the fix."""
        return True

    def probe(self, module: ModuleType) -> None:
        """Raise Misfit if upstream's code is not what the wrappers were written for."""

    def apply(self, module: ModuleType, edits: Edits) -> None:
        """Put each `wraps` method around its function. Any exception declines the patch.

        A patch that changes more overrides this, and changes things through `edits` alone.
        """
        self.probe(module)
        for name, method in vars(type(self)).items():
            if not hasattr(method, "wraps"):
                continue
            target, parameters, in_place = method.wraps
            *path, attribute = target.split(".")
            owner = functools.reduce(getattr, path, module)
            function = getattr(owner, attribute)
            function = probes.defined_in(module, function) if in_place else function
            probes.expect_parameters(function, *parameters)
            if in_place:
                edits.wrap_in_place(function, getattr(self, name))
            else:
                edits.wrap(owner, attribute, getattr(self, name))

    def concerns(self, setup: Setup) -> bool:
        """Tell whether this engine asks for the patch, on a release that needs it."""
        return setup.speculation is not None and self.required_by(setup.speculation)

    def required_by(self, speculation: Speculation) -> bool:
        """Answer `concerns` for a patch that depends on the speculative config alone."""
        return True


class Hook(Patch):
    """Connects a step of vLLM's to the planner, and decides nothing."""

    kind = "hook"
    in_report_mode = True


class Fix(Patch):
    """Mends a fault of upstream's. Without it, wrong output is refused and the rest warned of."""

    kind = "fix"
    without: Consequence
    backends: tuple[str, ...] = ()
    """The attention backends that have the fault. Without the fix, the rules pass them over."""
    precautionary = False
    """True where the configs cannot tell whether an engine will meet the fault."""

    @property
    def is_listed(self) -> bool:
        return not self.precautionary


class Feature(Patch):
    """Adds what upstream lacks, where the plan has it. Without it, the plan does not claim that."""

    kind = "feature"
