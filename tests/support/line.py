"""The release line of the vLLM that the tests run on.

Write `LINE >= "0.35"` for what began with a line, so that the test also holds on later lines.
"""

from importlib.metadata import version

from vllm_accel.releases import PINNED_SETS

LINE = ".".join(version("vllm").split(".")[:2])
HAS_ASCEND = any((pinned.vendor, pinned.line) == ("ascend", LINE) for pinned in PINNED_SETS)
"""Whether a release of vllm-ascend fits this line."""


def by_line(values):
    """Return the value of the newest key that is no newer than this line."""
    return values[max(line for line in values if line <= LINE)]


def among(lines):
    """Say whether this line is listed. A list that has 0.35 covers the later lines too."""
    return LINE in lines or (LINE > "0.35" and "0.35" in lines)
