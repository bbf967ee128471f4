"""AITER's quantisation by a given scale, for the queries of an fp8 cache."""

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import quantised


@kernel
def per_tensor_quant_hip(x, scale, quant_dtype):
    return quantised(x, quant_dtype, scale.item()), scale


@kernel
def static_per_tensor_quant(out, x, scale):
    out.copy_(quantised(x, out.dtype, scale.item()))


def dynamic_per_tensor_quant(out, x, scale):
    raise NotImplementedError("Quantisation that finds its own scale has no stand-in")
