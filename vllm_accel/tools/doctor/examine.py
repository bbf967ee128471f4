"""Compares this machine with the pinned set for its device, and says how to repair it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from vllm_accel import releases, settings
from vllm_accel.platforms.catalog import detect
from vllm_accel.releases import PinnedSet
from vllm_accel.tools.doctor import trial
from vllm_accel.tools.doctor.installed import installed_version
from vllm_accel.tools.redaction import hidden

UNFIT = ("declined", "displaced", "failed")
VersionOf = Callable[[str], str | None]


@dataclass(frozen=True)
class Component:
    name: str
    installed: str | None
    pinned: tuple[str, ...]
    ok: bool


@dataclass(frozen=True)
class Report:
    """Its fields are the keys of `vllm-accel doctor --json`, and so are public."""

    device: str | None
    pinned_set: str
    components: list[Component]
    patches: list[trial.PatchReport]
    notes: list[str]
    problems: list[str]
    repair: str | None


def examine(strict: bool = False) -> Report:
    """Examine this installation. With `strict`, any version outside the pinned set is a problem."""
    device = detect()
    pinned = choose_set(device.vendor if device else None, installed_version)
    components = compare(pinned, installed_version)
    loaded = _try_loading()

    vllm = installed_version("vllm")
    # vllm-ascend is written for one release exactly.
    near = vllm and pinned.vendor != "ascend" and not pinned.accepts("vllm", vllm)
    between_sets = vllm is not None and bool(near or releases.line_of(vllm) is None)
    wrong = [component for component in components if not component.ok]
    notes = []
    if vllm and between_sets and not releases.is_tested(vllm):
        notes.append(f"vLLM {vllm} is untested. It gets the patches that fit its code.")
    # A release outside the pinned sets has its own right versions, which we do not know.
    problems = [
        _describe(part) for part in wrong if strict or not (between_sets and part.installed)
    ]
    if loaded.failure and vllm is not None:
        problems.append(loaded.failure)
    problems += loaded.problems
    if strict:
        unfit = (patch for patch in loaded.patches if patch.state in UNFIT)
        problems += [f"The patch {patch.name} is {patch.state}: {patch.reason}" for patch in unfit]
    return Report(
        device=device.name if device else None,
        pinned_set=f"{pinned.vendor}-{pinned.line}",
        components=components,
        patches=loaded.patches,
        notes=list(map(hidden, notes + loaded.notes)),
        problems=list(map(hidden, problems)),
        repair=repair(pinned) if wrong and problems else None,
    )


def choose_set(card_vendor: str | None, version_of: VersionOf) -> PinnedSet:
    """Choose the pinned set. With no card, as in an image build, the vendor's software decides."""
    vendor = card_vendor or "host"
    if card_vendor is None and (version_of("vllm-ascend") or version_of("torch-npu")):
        vendor = "ascend"
    elif card_vendor is None and version_of("ROCm"):
        vendor = "rocm"
    vllm, ascend = version_of("vllm") or "", version_of("vllm-ascend") or ""
    return releases.pinned_set(vendor, releases.line_of(vllm) or releases.line_of(ascend) or vllm)


def compare(pinned: PinnedSet, version_of: VersionOf) -> list[Component]:
    components = []
    for name, pins in pinned.pins.items():
        installed = version_of(name)
        ok = pinned.accepts(name, installed) if installed else name in releases.OPTIONAL
        components.append(Component(name, installed, pins, ok))
    return components


def repair(pinned: PinnedSet) -> str:
    if pinned.image is None:
        return f"pip install {' '.join(pinned.requirements())}"
    return (
        f"Start from the image {pinned.image}, or reinstall in the order that docs/install.md "
        f"gives, with constraints/{pinned.vendor}-{pinned.line}.txt. "
        "PyPI's vllm and torch are CUDA builds, and would break this machine."
    )


def _try_loading() -> trial.Trial:
    try:
        settings.validate()
    except settings.SettingError as error:
        return trial.failed(str(error))
    if not find_spec("vllm"):
        return trial.failed("vLLM is not installed.")
    return trial.run_trial()


def _describe(component: Component) -> str:
    wanted = " or ".join(component.pinned)
    if component.installed:
        return f"{component.name} is {component.installed}, but the pinned set has {wanted}."
    if component.name == "ROCm":
        return f"No ROCm build of torch is installed. The pinned set has one for ROCm {wanted}."
    return f"{component.name} is not installed. The pinned set has {wanted}."
