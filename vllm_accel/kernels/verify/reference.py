"""The same attention in plain torch, a request at a time."""

import torch

from vllm_accel.kernels.verify.inputs import Batch, CachedLayer


def reference_attention(
    query: torch.Tensor, layer: CachedLayer, batch: Batch, query_rope: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp, in float32, for the tokens that belong to a request."""
    size = query.shape[2]
    whole_query = query if query_rope is None else torch.cat([query, query_rope], dim=2)
    starts = batch.query_starts.tolist()
    outs, lses = [], []
    for request, seq_len in enumerate(batch.seq_lens.tolist()):
        q = whole_query[starts[request] : starts[request + 1]].float()
        positions = torch.arange(seq_len - len(q), seq_len, device=q.device)[:, None]
        first = max(seq_len - len(q) + 1 - layer.window, 0) if layer.window else 0
        seen = torch.arange(first if len(q) else seq_len, seq_len, device=q.device)
        blocks = batch.block_table[request]
        k = _gather(layer.keys, layer.key_scale, blocks, seen)
        cached_values = layer.keys[..., :size] if layer.values is None else layer.values
        v = _gather(cached_values, layer.value_scale, blocks, seen)

        grouped = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
        scores = torch.einsum("tkgd,nkd->kgtn", grouped, k) * layer.scale
        if layer.soft_cap:
            scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
        if not batch.causal and layer.values is None:
            positions = torch.full_like(positions, seq_len - 1)
        hidden = (seen > positions) & batch.causal
        if layer.window:
            hidden |= (seen - positions).abs() >= layer.window
        scores = scores.masked_fill(hidden, -torch.inf)
        lse = scores.logsumexp(dim=3)
        if layer.sinks is not None:
            lse = torch.logaddexp(lse, layer.sinks.float().view(*lse.shape[:2], 1))
        weights = (scores - lse[..., None]).exp().masked_fill(hidden, 0)
        outs.append(torch.einsum("kgtn,nkd->tkgd", weights, v).flatten(1, 2))
        lses.append(lse.flatten(0, 1).T)
    return torch.cat(outs), torch.cat(lses)


def _gather(
    cache: torch.Tensor, scale: torch.Tensor | None, blocks: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    block_size = cache.shape[1]
    # As bytes, because not every device can index fp8.
    rows = cache.view(torch.uint8)[blocks[positions // block_size].long(), positions % block_size]
    return rows.view(cache.dtype).float() * (1.0 if scale is None else scale)
