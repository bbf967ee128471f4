"""The CPU kernels in plain torch, for installs that had no compiler."""

import torch

from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring

# Bounds the score matrix of a long prefill.
_QUERIES_AT_ONCE = 256


def store_kv(key: torch.Tensor, value: torch.Tensor, cache: PagedCache, batch: RaggedBatch) -> None:
    tokens = (batch.slots >= 0).nonzero().flatten()
    slots, block_size = batch.slots[tokens], cache.keys.shape[2]
    cache.keys[slots // block_size, :, slots % block_size] = key[tokens]
    cache.values[slots // block_size, :, slots % block_size] = value[tokens]


def paged_attention(
    query: torch.Tensor, cache: PagedCache, batch: RaggedBatch, scoring: Scoring, out: torch.Tensor
) -> None:
    starts, block_size = batch.query_starts.tolist(), cache.keys.shape[2]
    for request, length in enumerate(batch.context_lengths.tolist()):
        end = starts[request + 1]
        for first in range(starts[request], end, _QUERIES_AT_ONCE):
            rows = slice(first, min(first + _QUERIES_AT_ONCE, end))
            lowest, highest = length - end + rows.start, length - end + rows.stop
            if lowest < 0:  # padding: more queries than context
                out[rows] = 0
                continue
            oldest = max(0, lowest - scoring.window + 1) if scoring.window else 0
            seen = torch.arange(oldest, highest if batch.causal else length)
            blocks, offsets = batch.block_table[request, seen // block_size], seen % block_size
            distance = torch.arange(lowest, highest)[:, None] - seen
            out[rows] = _attend(
                query[rows],
                cache.keys[blocks, :, offsets],
                cache.values[blocks, :, offsets],
                distance if batch.causal else distance.abs(),
                scoring,
            )


def _attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    distance: torch.Tensor,
    scoring: Scoring,
) -> torch.Tensor:
    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * scoring.scale
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    if scoring.slopes is not None:
        penalty = distance.clamp(min=0).sqrt() if scoring.sqrt_distance else distance
        scores -= scoring.slopes.view(*scores.shape[:2], 1, 1) * penalty
    hidden = distance < 0
    if scoring.window:
        hidden |= distance >= scoring.window
    scores.masked_fill_(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float().view(*scores.shape[:2], 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values.float()).flatten(1, 2)
