"""Plain torch behind torch_npu's real operator schemas, for CPU tensors.

The schemas reject a wrong keyword or type. The checks here add limits that a schema cannot show.
"""

import torch

BOTTOM_RIGHT_CAUSAL = 3


def install():
    """Returns the registrations, which last as long as the result is kept."""
    npu, atb = (torch.library.Library(namespace, "IMPL") for namespace in ("npu", "atb"))
    npu.impl("npu_fused_infer_attention_score", _fused_attention, "CPU")
    npu.impl("npu_scatter_pa_kv_cache", _write_cache, "CPU")
    atb.impl("_npu_reshape_and_cache", _write_cache, "CPU")
    torch.Tensor.pin_memory = lambda tensor: tensor  # Pinning needs a device.
    return npu, atb


def _write_cache(key, value, key_cache, value_cache, slots, cache_mode="Norm"):
    assert cache_mode == "Norm"
    assert key.shape[1:] == key_cache.shape[2:]
    assert len(slots) == len(key) == len(value)
    key_cache.flatten(0, 1)[slots.long()] = key
    value_cache.flatten(0, 1)[slots.long()] = value


def _fused_attention(
    query,
    key,
    value,
    *,
    input_layout,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    num_heads,
    num_key_value_heads,
    scale,
    atten_mask=None,
    block_table=None,
    block_size=0,
    sparse_mode=0,
):
    assert input_layout == "TND"
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert query.shape[:2] == (actual_seq_lengths[-1], num_heads)
    assert len(actual_seq_lengths) == len(actual_seq_lengths_kv)
    if sparse_mode == BOTTOM_RIGHT_CAUSAL:
        assert torch.equal(atten_mask.bool(), torch.ones(2048, 2048).triu(1).bool())
    else:
        assert (sparse_mode, atten_mask) == (0, None)

    def context(tensor, request):
        """Lengths are running totals for packed keys, and each request's own for paged ones."""
        if block_table is None:
            return tensor.tensor_split(actual_seq_lengths_kv)[request]
        assert tensor.shape[1] == block_size == 128
        pages = tensor[block_table[request].long()].flatten(0, 1)
        return pages[: actual_seq_lengths_kv[request]].unflatten(1, (num_key_value_heads, -1))

    outputs = []
    for request, queries in enumerate(query.tensor_split(actual_seq_lengths[:-1])):
        keys, values = (
            context(tensor, request).float().repeat_interleave(num_heads // num_key_value_heads, 1)
            for tensor in (key, value)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", queries.float(), keys)
        if sparse_mode == BOTTOM_RIGHT_CAUSAL:
            future = torch.ones(scores.shape[1:]).triu(len(keys) - len(queries) + 1).bool()
            scores = scores.masked_fill(future, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    return torch.cat(outputs).to(query.dtype), query.new_empty(0)
