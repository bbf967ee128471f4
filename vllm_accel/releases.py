"""The supported release lines, and the set of versions that works on each device.

The figures come from each release's requirements files and Dockerfiles. Where those disagree, the
version in the vendor's official image is accepted too.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

TESTED_RELEASES = Path(__file__).with_name("tested_releases.txt")
"""Lists the releases of vLLM that pass `./dev releases`, which writes the file."""

TOOLKITS = ("CANN", "ROCm")
"""These are not Python packages, and a pin on one is a prefix of its version."""
OPTIONAL = ("triton-ascend", "amd-aiter", "CANN")
"""A 310P has no Triton, AITER serves only some cards, and CANN may lie out of sight."""


_COMPONENTS = {
    "ascend": ("vllm", "vllm-ascend", "torch", "torch-npu", "triton-ascend", "CANN"),
    "rocm": ("vllm", "torch", "amd-aiter", "ROCm"),
    "host": ("vllm", "torch"),
}
# One row for each line, newest first. A cell has the version to install, then others that work.
_VERSIONS: dict[str, list[tuple[str, ...]]] = {
    "ascend": [
        ("0.35.0", "0.35.0rc1", "2.13.0", "2.13.0.post1", "3.6.0", "9.2.1 9.3.0"),
        ("0.23.0", "0.23.0.post1", "2.10.0", "2.10.0.post4", "3.2.2", "9.1.0"),
        (
            "0.18.0",
            "0.18.0",
            "2.9.0",
            "2.9.0 2.9.0.post1",
            "3.2.0 3.2.0.dev20260322",
            "8.5.1 8.5.0",
        ),
    ],
    "rocm": [
        ("0.36.0", "2.14.0+rocm10.1.0", "0.1.31.post1", "10.1"),
        ("0.35.0", "2.13.0+rocm10.1.0", "0.1.30.post2", "10.1"),
        ("0.23.0", "2.10.0+git8514f05 2.11.0", "0.1.13.post1", "7.2 7.1"),
        ("0.18.0", "2.9.1+git8907517 2.10.0", "0.1.10.post2", "7.0 7.1"),
    ],
    "host": [
        ("0.36.0", "2.14.0"),
        ("0.35.0", "2.14.0"),
        ("0.23.0", "2.11.0"),
        ("0.18.0", "2.10.0"),
    ],
}


@dataclass(frozen=True)
class PinnedSet:
    vendor: str
    """`ascend`, `rocm`, or `host` for PyPI's builds."""
    pins: dict[str, tuple[str, ...]]
    """For each component, the version to install and then any others that work."""

    @property
    def line(self) -> str:
        return self.pins["vllm"][0].rpartition(".")[0]

    @property
    def image(self) -> str | None:
        if self.vendor == "ascend":
            return f"quay.io/ascend/vllm-ascend:v{self.pins['vllm-ascend'][0]}"
        return f"vllm/vllm-openai-rocm:v{self.pins['vllm'][0]}" if self.vendor == "rocm" else None

    def accepts(self, name: str, version: str) -> bool:
        """Compare a version with the pins, ignoring build tags such as `+empty`."""
        if name in TOOLKITS:
            return any(re.match(rf"{re.escape(pin)}(?!\d)", version) for pin in self.pins[name])
        return _without_tag(version) in map(_without_tag, self.pins[name])

    def requirements(self) -> list[str]:
        return [f"{name}=={pins[0]}" for name, pins in self.pins.items() if name not in TOOLKITS]


PINNED_SETS = tuple(
    PinnedSet(vendor, {name: tuple(cell.split()) for name, cell in zip(names, row, strict=True)})
    for vendor, names in _COMPONENTS.items()
    for row in _VERSIONS[vendor]
)
LINES = tuple(pinned.line for pinned in PINNED_SETS if pinned.vendor == "host")
"""Newest first. A vendor's default is the newest line for which it has a set."""


def pinned_set(vendor: str, version: str = "") -> PinnedSet:
    """Return the vendor's oldest set that is no older than this vLLM, or else its default set."""
    sets = [pinned for pinned in PINNED_SETS if pinned.vendor == vendor]
    # A build from a clone without tags calls itself 0.1.dev1, whatever its age.
    later = [pinned for pinned in sets if (0, 1) < _minor(version) <= _minor(pinned.line)]
    return later[-1] if later else sets[0]


def line_of(version: str) -> str | None:
    """Return the line of a vLLM version such as `0.18.0+rocm700`, or None between the lines."""
    return next((line for line in LINES if _minor(line) == _minor(version)), None)


def is_tested(version: str) -> bool:
    """Say whether this release of vLLM, in any vendor's build, passes `./dev releases`."""
    return _without_tag(version) in TESTED_RELEASES.read_text().split()


def downgrade_advice(vendor: str, version: str) -> str | None:
    """Say what to install on Ascend if this vLLM is newer than any known vllm-ascend supports."""
    pinned = pinned_set(vendor)
    if "vllm-ascend" not in pinned.pins or _minor(version) <= _minor(pinned.line):
        return None
    vllm, vllm_ascend = pinned.pins["vllm"][0], pinned.pins["vllm-ascend"][0]
    return (
        f"vllm-accel knows no vllm-ascend for vLLM {version}, so it predicts the card's backends "
        f"from vllm-ascend {vllm_ascend}. On the card, install that with vLLM {vllm}, "
        f"or use the image {pinned.image}."
    )


def _minor(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release[:2]
    except InvalidVersion:
        return ()


def _without_tag(version: str) -> str:
    return version.partition("+")[0]
