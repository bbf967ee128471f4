"""The release line of the vLLM that the tests run on. None between the lines."""

from importlib.metadata import version

from vllm_accel.releases import PINNED_SETS, line_of

LINE = line_of(version("vllm"))
HAS_ASCEND = any((pinned.vendor, pinned.line) == ("ascend", LINE) for pinned in PINNED_SETS)
"""Whether a release of vllm-ascend fits this line."""
