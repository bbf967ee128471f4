"""Plain-torch forms of the CUDA kernels that single models and block drafts call."""

import functools
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn.functional import rms_norm
from vllm import _custom_ops


@functools.cache
def install() -> None:
    """Replace the CUDA kernels. Call before a model runs."""
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = _rms_norm, _rotary_embedding
    _custom_ops.ngram_compute_n_gram_ids = _longcat_ngram_ids
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = _minimax_m3_norm_and_rotate
    # Its package takes seconds to import.
    wrapt.register_post_import_hook(_replace_norm, "vllm.models.minimax_m3.nvidia.ops.norm_mxfp8")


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


def _minimax_m3_norm_and_rotate(
    qkv: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    _rotary_dim: int,
    eps: float,
    *sparse: Any,
    **options: Any,
) -> None:
    if sparse or options.keys() - {"kv_cache_dtype"}:
        raise NotImplementedError(
            "The host platform has only the dense layers of MiniMax-M3. Use an accelerator."
        )
    heads = qkv.unflatten(1, (num_heads + 2 * num_kv_heads, -1))
    queries, keys, _ = heads.tensor_split([num_heads, num_heads + num_kv_heads], dim=1)
    queries.copy_(_gemma_norm(queries, query_weight, eps))
    keys.copy_(_gemma_norm(keys, key_weight, eps))
    _rotary_embedding(positions, queries, keys, heads.shape[-1], cos_sin, neox=True)


def _replace_norm(module: ModuleType) -> None:
    """Its Triton kernel gives bfloat16, whatever the model's type."""
    vars(module)["gemma_rmsnorm_mxfp8"] = _minimax_m3_add_and_norm


def _minimax_m3_add_and_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, mxfp8: bool
) -> tuple[Tensor, None]:
    assert not mxfp8, "Only FlashInfer's linear layers ask for it."
    return _gemma_norm(x if residual is None else residual.add_(x), weight, eps), None


def _gemma_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x.float(), weight.shape, 1 + weight.float(), eps).to(x.dtype)
