"""Attention in plain torch, for the stand-ins of AMD's compiled kernels."""

from itertools import pairwise

import torch


def attend(query, key, value, scale, causal=True, window=-1, softcap=0, sinks=None):
    """The output and the log-sum-exp for one sequence. All are [tokens, heads, ...].

    The queries are its last tokens. `window` counts the keys before a query's own.
    """
    key, value = (
        x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    scores = torch.einsum("qhd,khd->qhk", query.float(), key) * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    hidden = (causal & (behind < 0)) | ((window >= 0) & (behind > window))
    scores = scores.masked_fill(hidden[:, None], -torch.inf)
    total = scores.logsumexp(-1)
    if sinks is not None:
        total = total.logaddexp(sinks.float())
    return torch.einsum("qhk,khd->qhd", (scores - total[..., None]).exp(), value), total


def spans(starts):
    return [slice(*ends) for ends in pairwise(starts.tolist())]


def packed(query, key, value, query_starts, key_starts, scale, **options):
    """Sequences that lie end to end. The log-sum-exp is [heads, tokens], as FlashAttention's."""
    output = query.new_zeros(*query.shape[:2], value.shape[-1])
    totals = torch.zeros(query.shape[:2], dtype=torch.float32)
    for rows, keys in zip(spans(query_starts), spans(key_starts), strict=True):
        output[rows], totals[rows] = attend(query[rows], key[keys], value[keys], scale, **options)
    return output, totals.T.contiguous()


def fp8(cache_dtype):
    from vllm.platforms import current_platform

    return torch.float8_e5m2 if cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()


def quantised(values, dtype, scale):
    """A card saturates on the way to fp8."""
    largest = torch.finfo(dtype).max
    return (values.float() / scale).clamp(-largest, largest).to(dtype)


def as_stored(values, cache, cache_dtype, scale):
    if not cache_dtype.startswith("fp8"):
        return values
    return quantised(values, fp8(cache_dtype), scale).view(cache.dtype)


def read(cache, blocks, length, scale=None, cache_dtype="fp8"):
    """A sequence's first tokens, from a cache of [blocks, block size, ...]."""
    tokens = torch.arange(int(length))
    values = cache[blocks[tokens // cache.shape[1]].long(), tokens % cache.shape[1]]
    if values.dtype == torch.uint8:
        values = values.view(fp8(cache_dtype))
    # A kernel reads a scale by its address, and 0.18 may give a view of it with no rows.
    return values.float() * (scale.as_strided((), ()) if values.element_size() == 1 else 1)


def write(cache, slots, values):
    """Into a cache of [blocks, block size, ...]. A negative slot is padding."""
    values, slots = values[: len(slots)][slots >= 0], slots[slots >= 0]
    cache[slots // cache.shape[1], slots % cache.shape[1]] = values.view(-1, *cache.shape[2:])
