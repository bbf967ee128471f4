"""Plain-torch forms of the CUDA kernels that single models and block drafts call."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from vllm import _custom_ops


@functools.cache
def install() -> None:
    """Replace the CUDA kernels. Call before a model runs."""
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = _rms_norm, _rotary_embedding
    _custom_ops.ngram_compute_n_gram_ids = _longcat_ngram_ids
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = _refuse_minimax_m3


def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """A matrix of weights has a row for each entry of the first dimension."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (x.dim() - 2), -1)
    out.copy_(rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight)


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, size: int, cos_sin: Tensor, neox: bool
) -> None:
    cos, sin = cos_sin[positions.flatten(), None].chunk(2, dim=-1)
    for heads in (query,) if key is None else (query, key):
        turning = heads.view(len(cos), -1, size)[..., : cos_sin.shape[-1]]
        low, high = turning.chunk(2, dim=-1) if neox else (turning[..., ::2], turning[..., 1::2])
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def _longcat_ngram_ids(
    longest: int,
    _splits: int,
    powers: Tensor,
    moduli: Tensor,
    offsets: Tensor,
    query_starts: Tensor,
    history: Tensor,
    rows: Tensor,
    first_columns: Tensor,
    ids: Tensor,
) -> None:
    """Hash the n-grams that end at each token. A negative token cuts an n-gram short."""
    request = torch.repeat_interleave(query_starts.diff().long())
    column = first_columns[request] + torch.arange(len(request)) - query_starts[request]
    back = torch.arange(longest)
    columns = column[:, None] - back
    tokens = history[rows[request, None], columns.clamp(min=0)].long()
    tokens *= ((columns >= 0) & (tokens >= 0)).cumprod(dim=1)
    within = back < torch.arange(2, longest + 1)[:, None, None]
    hashes = (tokens[:, None, None] * powers * within).sum(dim=-1) % moduli
    ids.copy_(hashes.flatten(1) + offsets[:-1])


def _refuse_minimax_m3(*_: object, **__: object) -> None:
    raise NotImplementedError("The host platform lacks MiniMax-M3's kernels. Use an accelerator.")
