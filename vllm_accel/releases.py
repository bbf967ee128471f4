"""The release lines that we support, and the set of versions that works on each device.

The figures come from each release's requirements files and Dockerfiles. Where those disagree, the
version in the vendor's official image is accepted too.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

LINES = ("0.35", "0.23", "0.18")
"""Newest first. The first is the default."""

TOOLKITS = ("CANN", "ROCm")
"""These are not Python packages, and a pin on one is a prefix of its version."""
OPTIONAL = ("triton-ascend", "amd-aiter", "CANN")
"""A 310P has no Triton, AITER serves only some cards, and CANN may lie where we cannot see it."""


@dataclass(frozen=True)
class PinnedSet:
    vendor: str
    """`ascend`, `rocm`, or `host` for PyPI's builds."""
    line: str
    pins: dict[str, tuple[str, ...]]
    """For each component, the version to install and then any others that work."""
    image: str | None = None

    def accepts(self, name: str, version: str) -> bool:
        """Build tags such as `+empty` and `+git8514f05` differ between images, and are ignored."""
        if name in TOOLKITS:
            return any(re.match(rf"{re.escape(pin)}(?!\d)", version) for pin in self.pins[name])
        return _without_tag(version) in map(_without_tag, self.pins[name])

    def requirements(self) -> list[str]:
        return [f"{name}=={pins[0]}" for name, pins in self.pins.items() if name not in TOOLKITS]


PINNED_SETS = (
    PinnedSet(
        "ascend",
        "0.35",
        {
            "vllm": ("0.35.0",),
            "vllm-ascend": ("0.35.0rc1",),
            "torch": ("2.13.0",),
            "torch-npu": ("2.13.0.post1",),
            "triton-ascend": ("3.6.0",),
            "CANN": ("9.2.1", "9.3.0"),
        },
        "quay.io/ascend/vllm-ascend:v0.35.0rc1",
    ),
    PinnedSet(
        "ascend",
        "0.23",
        {
            "vllm": ("0.23.0",),
            "vllm-ascend": ("0.23.0.post1",),
            "torch": ("2.10.0",),
            "torch-npu": ("2.10.0.post4",),
            "triton-ascend": ("3.2.2",),
            "CANN": ("9.1.0",),
        },
        "quay.io/ascend/vllm-ascend:v0.23.0.post1",
    ),
    PinnedSet(
        "ascend",
        "0.18",
        {
            "vllm": ("0.18.0",),
            "vllm-ascend": ("0.18.0",),
            "torch": ("2.9.0",),
            "torch-npu": ("2.9.0", "2.9.0.post1"),
            "triton-ascend": ("3.2.0", "3.2.0.dev20260322"),
            "CANN": ("8.5.1", "8.5.0"),
        },
        "quay.io/ascend/vllm-ascend:v0.18.0",
    ),
    PinnedSet(
        "rocm",
        "0.35",
        {
            "vllm": ("0.35.0",),
            "torch": ("2.13.0+rocm10.1.0",),
            "amd-aiter": ("0.1.30.post2",),
            "ROCm": ("10.1",),
        },
        "vllm/vllm-openai-rocm:v0.35.0",
    ),
    PinnedSet(
        "rocm",
        "0.23",
        {
            "vllm": ("0.23.0",),
            "torch": ("2.10.0+git8514f05", "2.11.0"),
            "amd-aiter": ("0.1.13.post1",),
            "ROCm": ("7.2", "7.1"),
        },
        "vllm/vllm-openai-rocm:v0.23.0",
    ),
    PinnedSet(
        "rocm",
        "0.18",
        {
            "vllm": ("0.18.0",),
            "torch": ("2.9.1+git8907517", "2.10.0"),
            "amd-aiter": ("0.1.10.post2",),
            "ROCm": ("7.0", "7.1"),
        },
        "vllm/vllm-openai-rocm:v0.18.0",
    ),
    PinnedSet("host", "0.35", {"vllm": ("0.35.0",), "torch": ("2.14.0",)}),
    PinnedSet("host", "0.23", {"vllm": ("0.23.0",), "torch": ("2.11.0",)}),
    PinnedSet("host", "0.18", {"vllm": ("0.18.0",), "torch": ("2.10.0",)}),
)


def pinned_set(vendor: str, line: str = LINES[0]) -> PinnedSet:
    return next(each for each in PINNED_SETS if (each.vendor, each.line) == (vendor, line))


def line_of(version: str) -> str | None:
    """The line of a vLLM version such as `0.18.0+rocm700`, or None if it is on none of ours."""
    return next((line for line in LINES if _minor(line) == _minor(version)), None)


def nearest_line(version: str) -> str:
    """The line to move to: the oldest that is no step back, or else the default."""
    minor = _minor(version)
    # A build from a clone without tags calls itself 0.1.dev1, whatever its age.
    later = [line for line in LINES if (0, 1) < minor <= _minor(line)]
    return later[-1] if later else LINES[0]


def working_release(lines: Collection[str]) -> str:
    """The newest of these lines, as a release to install."""
    line = next(line for line in LINES if line in lines)
    return f"vLLM {pinned_set('host', line).pins['vllm'][0]}"


def _minor(version: str) -> tuple[int, ...]:
    try:
        return Version(version).release[:2]
    except InvalidVersion:
        return ()


def _without_tag(version: str) -> str:
    return version.partition("+")[0]
