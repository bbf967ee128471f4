"""How to read the residual stream out of each kind of decoder layer.

A tuple's length does not tell: some layers return a residual that is already added. So a layer is
read only if the support matrix holds its convention, for the very code that it now has.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from vllm_accel.methods import support_matrix
from vllm_accel.patching.probes import call_fingerprint

# Layers that a vendor replaces or has for itself. The support matrix is taken on the host, and
# misses them.
REPLACED = {
    "vllm.model_executor.models.step3p5.Step3p5DecoderLayer@76d46a901c81": "whole",
    "vllm.models.deepseek_v32.amd.model.DeepseekV32DecoderLayer@b48ccfdd8b77": "partial",
    "vllm.models.qwen3_5.amd.model.Qwen3_5DecoderLayer@dadc09eb7ad4": "separate",
}


def read_stream(convention: str, output: Tensor | Sequence[Tensor]) -> Tensor:
    """Return the residual stream as a new tensor, since fused norms overwrite their inputs.

    A layer returns it `whole`, `added` as the first of a tuple, or in two `separate` parts.
    `blended` is `separate` in Solar's loop, which then mixes earlier states in. `partial` is
    `separate` with a first part that the next layer has yet to sum over the ranks.
    """
    if convention == "partial":
        from vllm.distributed import tensor_model_parallel_all_reduce

        return tensor_model_parallel_all_reduce(output[0]) + output[1]
    if convention in ("separate", "blended"):
        return output[0] + output[1]
    return (output if isinstance(output, Tensor) else output[0]).clone()


def convention_of(layer_class: type) -> str | None:
    return established().get(identity(layer_class))


def identity(layer_class: type) -> str:
    """Name the class, with a digest of its code. Not cached: a vendor may replace a method."""
    try:
        digest = call_fingerprint(layer_class)
    except (OSError, TypeError, SyntaxError, AssertionError):  # It has no source of its own.
        digest = "unknown"
    return f"{layer_class.__module__}.{layer_class.__name__}@{digest}"


@functools.cache
def established() -> dict[str, str]:
    """Return the conventions of all lines, since any release may have the layers of any line."""
    return REPLACED | {
        layer: convention
        for release in support_matrix.releases().values()
        for record in release.architectures.values()
        for layer, convention in record.layers.items()
    }
