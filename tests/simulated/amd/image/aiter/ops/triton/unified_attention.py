"""AITER's unified attention."""

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import attend, read, spans


@kernel
def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, alibi_slopes=None,
    output_scale=None, sinks=None, shuffled_kv_cache=False,
):  # fmt: skip
    assert (causal, alibi_slopes, output_scale, shuffled_kv_cache) == (True, None, None, False)
    query = q.float() * (1 if q_descale is None else q_descale)
    options = {"window": window_size[0], "softcap": softcap, "sinks": sinks}
    # The kernel reads through the pointer, and vLLM 0.18 passes a view that is one short.
    starts = cu_seqlens_q.as_strided([len(seqused_k) + 1], [1])
    for rows, blocks, length in zip(spans(starts), block_table, seqused_k, strict=False):
        key, value = read(k, blocks, length, k_descale), read(v, blocks, length, v_descale)
        out[rows] = attend(query[rows], key, value, softmax_scale, **options)[0]
