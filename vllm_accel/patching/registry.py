"""Finds the patches, applies each when its module is there, and keeps their states."""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import ModuleType

import wrapt
from packaging.version import Version

from vllm_accel import guard, settings
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import vllm_release
from vllm_accel.log import get_logger
from vllm_accel.patching.edits import Edits
from vllm_accel.patching.patch import Feature, Fix, Hook, Patch, PatchState, PatchStatus
from vllm_accel.patching.probes import Misfit

logger = get_logger(__name__)


class Registry:
    def __init__(self, patches: Iterable[Patch]) -> None:
        self.patches = tuple(patches)
        self._statuses: dict[str, PatchStatus] = {}
        self._edits: dict[str, Edits] = {}
        self._only_report = False
        self._reported: set[str] = set()

    def install(self, disabled: Collection[str] = (), only_report: bool = False) -> None:
        """Apply each patch now, or when its module is imported. A second call changes nothing."""
        left_out = self._named(disabled)
        self._only_report = only_report
        for patch in self.patches:
            if patch.name in self._statuses:
                continue
            if patch.name in left_out:
                self._set(patch, PatchState.DISABLED, f"{settings.DISABLE_PATCHES.name} names it")
            else:
                self._set(patch, PatchState.WAITING, f"{patch.module} has not been imported")
                wrapt.register_post_import_hook(functools.partial(self._apply, patch), patch.module)

    def status(self, patch: Patch) -> PatchStatus:
        if patch.name in guard.failures:
            return PatchStatus(PatchState.FAILED, guard.failures[patch.name])
        edits = self._edits.get(patch.name)
        lost = [str(edit) for edit in edits.planned if not edit.in_force()] if edits else []
        if lost:
            return PatchStatus(
                PatchState.DISPLACED, f"something else has since patched {', '.join(lost)}"
            )
        return self._statuses.get(
            patch.name, PatchStatus(PatchState.DISABLED, "the plugin is not loaded")
        )

    def statuses(self) -> dict[Patch, PatchStatus]:
        return {patch: self.status(patch) for patch in self.patches}

    def wanted_by(self, setup: Setup, load: bool = False) -> dict[Patch, PatchStatus]:
        """Return the patches that this engine asks for. `load` imports their modules first.

        One that report mode has held back counts as applied.
        """
        wanted = [patch for patch in self.patches if patch.concerns(setup)]
        for patch in wanted if load else ():
            if patch.is_listed and not (isinstance(patch, Fix) and patch.backends):
                with suppress(ImportError):
                    importlib.import_module(patch.module)
        return {patch: self._status_in_a_plan(patch) for patch in wanted}

    def missing_fixes(self, release: Version | None) -> frozenset[str]:
        """Name the fixes that this release needs, and that are not in place or on their way."""
        missing = set()
        for patch in self.patches:
            state = self._status_in_a_plan(patch).state
            disabled = state is PatchState.DISABLED and patch.releases.may_include(release)
            if isinstance(patch, Fix) and (
                disabled or state in (PatchState.DECLINED, PatchState.FAILED)
            ):
                missing.add(patch.name)
        return frozenset(missing)

    def _status_in_a_plan(self, patch: Patch) -> PatchStatus:
        held_back = patch.name in self._reported
        return PatchStatus(PatchState.APPLIED, "it would be") if held_back else self.status(patch)

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        try:
            self._set(patch, *self._attempt(patch, module))
        except Exception as error:
            reason = str(error) if isinstance(error, Misfit) else repr(error)
            self._set(patch, PatchState.DECLINED, reason)
            guard.notify()

    def _attempt(self, patch: Patch, module: ModuleType) -> tuple[PatchState, str]:
        if not _is_needed(patch, module):
            return PatchState.NOT_NEEDED, patch.why_not_needed
        edits = Edits(patch.name)
        patch.apply(module, edits)
        for owner, theirs in self._edits.items():
            for edit in edits.planned:
                if any(edit.collides_with(other) for other in theirs.planned):
                    raise Misfit(f"{edit} belongs to the patch {owner}")
        if self._only_report and not patch.in_report_mode:
            self._reported.add(patch.name)
            return PatchState.DISABLED, f"{settings.MODE.name} is report"
        edits.commit()
        self._edits[patch.name] = edits
        return (
            PatchState.APPLIED,
            f"to {', '.join(dict.fromkeys(map(str, edits.planned))) or 'the config'}",
        )

    def _set(self, patch: Patch, state: PatchState, reason: str) -> None:
        self._statuses[patch.name] = PatchStatus(state, reason)
        logger.debug("Patch %s is %s: %s", patch.name, state.value, reason)

    def _named(self, names: Collection[str]) -> set[str]:
        known = [patch.name for patch in self.patches]
        chosen = {name.replace("_", "-") for name in names}
        for name in sorted(chosen - {"all", *known}):
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise settings.SettingError(
                f"{settings.DISABLE_PATCHES.name} names {name!r}, which is no patch.{hint} "
                f"It takes all, or any of: {', '.join(known)}."
            )
        return set(known) if "all" in chosen else chosen


def _is_needed(patch: Patch, module: ModuleType) -> bool:
    """Ask upstream's code. If that has moved, a release with the fix must not lose its engines."""
    try:
        return patch.needed(module)
    except Exception:
        if patch.releases.may_include(vllm_release()):
            raise
        return False


@functools.cache
def registry() -> Registry:
    """Return this process's registry of every patch in patches/."""
    package = importlib.import_module("vllm_accel.patches")
    files = sorted({file.name for file in pkgutil.iter_modules(package.__path__)})
    modules = [importlib.import_module(f"{package.__name__}.{file}") for file in files]
    return Registry(
        value()
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and {Hook, Fix, Feature} & set(value.__bases__)
    )
