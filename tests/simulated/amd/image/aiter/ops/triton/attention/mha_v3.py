"""AITER's attention over a paged cache, for a block draft's queries that see each other."""

import torch

from tests.simulated.any_card.graphs import kernel
from tests.simulated.rocm_card.attention import attend, read


@kernel
def flash_attn_with_kvcache(
    q, k_cache, v_cache, cache_seqlens, softmax_scale, causal, window_size, softcap, q_descale,
    k_descale, v_descale, page_table,
):  # fmt: skip
    assert q_descale is None
    output = torch.empty_like(q)
    for row, (blocks, length) in enumerate(zip(page_table, cache_seqlens, strict=True)):
        key = read(k_cache, blocks, length, k_descale)
        value = read(v_cache, blocks, length, v_descale)
        output[row] = attend(q[row], key, value, softmax_scale, causal, window_size[0], softcap)[0]
    return output
