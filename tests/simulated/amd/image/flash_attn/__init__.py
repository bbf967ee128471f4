"""Stands in for AMD's build of FlashAttention, which prefills MLA."""

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import packed


@kernel
def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    softmax_scale=None, causal=False, return_attn_probs=False,
):  # fmt: skip
    output, totals = packed(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal=causal)
    return (output, totals, None) if return_attn_probs else output
