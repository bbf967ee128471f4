"""The card's attention and KV cache operators, in plain torch.

Each takes only the options that it models, so that any other is an error and not ignored.
"""

from itertools import accumulate

import torch

from tests.simulated.ascend_card.device import NpuIsCpu
from tests.simulated.ascend_card.layers import interleave_rope, rms_norm

NO_MASK, BOTTOM_RIGHT_CAUSAL, BAND = 0, 3, 4
UNLIMITED = 2**31 - 1


def write_cache(key, value, key_cache, value_cache, slots, cache_mode="Norm"):
    assert cache_mode == "Norm"
    assert len(slots) == len(key) == len(value)
    _scatter(key_cache, slots, key)
    _scatter(value_cache, slots, value)


def _scatter(cache, slots, rows):
    assert rows.shape[1:] == cache.shape[2:]
    kept = slots >= 0  # -1 is padding
    slots, block_size = slots[kept].long(), cache.shape[1]
    cache[slots // block_size, slots % block_size] = rows[kept]


def write_latent_cache(
    kv, gamma, cos, sin, slots, rope_cache, latent_cache, *, epsilon=1e-5, cache_mode,
    is_output_kv=False,
):  # fmt: skip
    assert cache_mode == "PA"
    latent, rope = kv.tensor_split([len(gamma)], dim=-1)
    latent, rope = rms_norm(latent, gamma, epsilon)[0], interleave_rope(rope, cos, sin)
    _scatter(latent_cache, slots, latent[:, 0])
    _scatter(rope_cache, slots, rope[:, 0])
    outputs = [
        each if is_output_kv else torch.full_like(each, torch.nan) for each in (rope, latent)
    ]
    return rope_cache, latent_cache, *outputs


def read_cache(key_cache, value_cache, table, lengths, *, seq_starts, key, value):
    for cache, output in ((key_cache, key), (value_cache, value)):
        spans = zip(table.long(), seq_starts.tolist(), lengths.tolist(), strict=True)
        output[:] = torch.cat([cache[row].flatten(0, 1)[at : at + n] for row, at, n in spans])
    return key, value


def gather_cache(key_cache, value_cache, table, lengths, key, value, *, seq_offset):
    read_cache(key_cache, value_cache, table, lengths, seq_starts=seq_offset, key=key, value=value)


def fused_attention(
    query, key, value, *, input_layout, actual_seq_lengths_kv, num_heads=1, num_key_value_heads,
    scale=1.0, actual_seq_lengths=None, query_rope=None, key_rope=None, atten_mask=None,
    block_table=None, block_size=0, sparse_mode=NO_MASK, pre_tokens=UNLIMITED,
    next_tokens=UNLIMITED, softmax_lse_flag=False,
):  # fmt: skip
    assert query.dtype in (torch.float16, torch.bfloat16) or NpuIsCpu.keeps_float32
    assert query.dtype == key.dtype == value.dtype
    if sparse_mode == NO_MASK:
        assert atten_mask is None
    else:
        assert sparse_mode == BOTTOM_RIGHT_CAUSAL or (sparse_mode, next_tokens) == (BAND, 0)
        assert atten_mask.shape == (2048, 2048)
        assert torch.equal(atten_mask[:64, :64].bool(), torch.ones(64, 64).triu(1).bool())
    if query_rope is not None:
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    if input_layout == "BNSD_NBSD":
        query, actual_seq_lengths = query.squeeze(2), range(1, len(query) + 1)
    else:
        assert input_layout in ("TND", "TND_NTD")
    assert query.shape[:2] == (actual_seq_lengths[-1], num_heads)

    def contexts(tensor):
        """Lengths are running totals for packed keys, and each request's own for paged ones."""
        if block_table is None:
            return tensor.tensor_split(actual_seq_lengths_kv)[:-1]
        if tensor.dim() == 4:  # [blocks, heads, block, size]
            tensor = tensor.transpose(1, 2).flatten(2)
        assert tensor.shape[1] == block_size
        assert block_size % 16 == 0
        return [
            tensor[row].flatten(0, 1)[:length].unflatten(1, (num_key_value_heads, -1))
            for row, length in zip(block_table.long(), actual_seq_lengths_kv, strict=False)
        ]

    queries = query.tensor_split(list(actual_seq_lengths))[:-1]
    window = {NO_MASK: None, BOTTOM_RIGHT_CAUSAL: UNLIMITED, BAND: pre_tokens}[sparse_mode]
    output, lse = _attend(queries, contexts(key), contexts(value), scale, window)
    if input_layout != "TND":
        output = output.transpose(0, 1).contiguous()
    if input_layout == "BNSD_NBSD":
        output = output.unsqueeze(2)
    return output.to(query.dtype), lse[..., None] if softmax_lse_flag else lse.new_empty(0)


def fused_attention_v2(query, key, value, **options):
    renamed = {
        "num_query_heads": "num_heads",
        "softmax_scale": "scale",
        "actual_seq_qlen": "actual_seq_lengths",
        "actual_seq_kvlen": "actual_seq_lengths_kv",
        "return_softmax_lse": "softmax_lse_flag",
    }
    options = {renamed.get(name, name): each for name, each in options.items()}
    return fused_attention(query, key, value, **options)


def workspace(query, key, value, **options):
    return query.new_empty(1)


def ring_mla(
    q_nope, q_rope, k_nope, k_rope, value, mask, seqlen, head_num, kv_head_num, *, qk_scale,
    kernel_type, calc_type="calc_type_default", mask_type="no_mask", input_layout="type_bsnd",
    pre_out=None, prev_lse=None, output, softmax_lse,
):  # fmt: skip
    """`seqlen` is each request's length, or one row of them for queries and one for keys."""
    assert (input_layout, head_num, kv_head_num) == ("type_bsnd", q_nope.shape[1], value.shape[1])
    of_queries, of_keys = (list(accumulate(row)) for row in seqlen.expand(2, -1).tolist())
    result, lse = _attend(
        torch.cat([q_nope, q_rope], -1).tensor_split(of_queries)[:-1],
        torch.cat([k_nope, k_rope], -1).tensor_split(of_keys)[:-1],
        value.tensor_split(of_keys)[:-1],
        qk_scale,
        {"mask_type_triu": UNLIMITED, "no_mask": None}[mask_type],
    )
    if calc_type != "calc_type_first_ring":
        result, lse = merge_attention([prev_lse.T, lse], [pre_out, result], 0)
    return output.copy_(result), softmax_lse.copy_(lse.T)


def merge_attention(lses, outputs, update_type):
    lses = torch.stack(lses)
    return (lses.softmax(0)[..., None] * torch.stack(outputs)).sum(0), lses.logsumexp(0)


def _attend(queries, keys, values, scale, window):
    """By request. `window` is how many earlier keys a query sees, or None if it sees all keys."""
    outputs, lses = [], []
    for query, *context in zip(queries, keys, values, strict=True):
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in context)
        scores = scale * torch.einsum("qhd,khd->hqk", query.float(), key)
        if window is not None:
            age = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
            scores = scores.masked_fill((age < 0) | (age > window), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value))
        lses.append(scores.logsumexp(-1).T)
    return torch.cat(outputs), torch.cat(lses)
