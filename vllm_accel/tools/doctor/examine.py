"""Compares this machine with the pinned set for its device, and says how to repair it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from vllm_accel import releases, settings
from vllm_accel.platforms.catalog import detect
from vllm_accel.releases import PinnedSet
from vllm_accel.tools.doctor import trial
from vllm_accel.tools.doctor.installed import installed_version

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


def examine(commands: Sequence[str] = (), strict: bool = False) -> Report:
    """`commands` are those whose imports are tried. With `strict`, untested is a problem."""
    device = detect()
    pinned = choose_set(device.vendor if device else None, installed_version)
    components = compare(pinned, installed_version)
    loaded = _try_loading(commands)

    vllm = installed_version("vllm")
    # vllm-ascend is written for one release exactly.
    near = vllm and pinned.vendor != "ascend" and not pinned.accepts("vllm", vllm)
    untested = vllm is not None and bool(near or releases.line_of(vllm) is None)
    wrong = [component for component in components if not component.ok]
    notes = []
    if untested:
        notes.append(f"vLLM {vllm} is untested. It gets the patches that fit its code.")
    # An untested release has its own right versions, which we do not know.
    problems = [_describe(each) for each in wrong if strict or not (untested and each.installed)]
    if loaded.failure and vllm is not None:
        problems.append(loaded.failure)
    problems += loaded.problems
    if strict:
        unfit = (each for each in loaded.patches if each.state in ("declined", "displaced"))
        problems += [f"The patch {each.name} is {each.state}." for each in unfit]
    return Report(
        device=device.name if device else None,
        pinned_set=f"{pinned.vendor}-{pinned.line}",
        components=components,
        patches=loaded.patches,
        notes=notes + loaded.notes,
        problems=problems,
        repair=repair(pinned) if wrong and problems else None,
    )


def choose_set(card_vendor: str | None, version_of: VersionOf) -> PinnedSet:
    """With no card in sight, as while an image is built, a vendor's software still decides."""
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
        found = version_of(name)
        ok = pinned.accepts(name, found) if found else name in releases.OPTIONAL
        components.append(Component(name, found, pins, ok))
    return components


def repair(pinned: PinnedSet) -> str:
    if pinned.image is None:
        return f"pip install {' '.join(pinned.requirements())}"
    return (
        f"Start from the image {pinned.image}, or reinstall in the order that docs/install.md "
        f"gives, with constraints/{pinned.vendor}-{pinned.line}.txt. "
        "PyPI's vllm and torch are CUDA builds, and would break this machine."
    )


def _try_loading(commands: Sequence[str]) -> trial.Trial:
    try:
        settings.validate()
    except settings.SettingError as error:
        return trial.failed(str(error))
    if not find_spec("vllm"):
        return trial.failed("vLLM is not installed.")
    return trial.run_trial(commands)


def _describe(component: Component) -> str:
    wanted = " or ".join(component.pinned)
    if component.installed:
        return f"{component.name} is {component.installed}, but this set needs {wanted}."
    if component.name == "ROCm":
        return f"No ROCm build of torch is installed. This set needs one for ROCm {wanted}."
    return f"{component.name} is not installed. This set needs {wanted}."
