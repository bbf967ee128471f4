"""The release line of the vLLM that the tests run on. None between the lines."""

from importlib.metadata import version

from vllm_accel.releases import line_of

LINE = line_of(version("vllm"))
