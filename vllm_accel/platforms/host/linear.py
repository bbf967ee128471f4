"""Sends a model's unquantised matrix products to the C++ kernel."""

import mmap
from contextlib import suppress
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from vllm_accel.kernels.host import ops

_HUGE_PAGE_BYTES = 2 << 20


def _product(
    layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if x.dim() == 2:
        return ops.linear(x, layer.weight, bias)
    return ops.linear(x.reshape(-1, x.shape[-1]), layer.weight, bias).view(*x.shape[:-1], -1)


def use_native_products(model: torch.nn.Module) -> None:
    weights = {}
    for layer in model.modules():
        method: Any = getattr(layer, "quant_method", None)
        if type(method) not in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
            continue
        weight = getattr(layer, "weight", None)
        if weight is None or weight.is_meta:  # as the head of a pooling model is
            continue
        # The draft can share a layer with the target, which has had its turn.
        if method.apply is not _product and weight.dtype in ops.FLOAT_TYPES:
            method.apply = _product
            weights[id(weight)] = weight
    _move_to_huge_pages(list(weights.values()))


def _move_to_huge_pages(weights: list[torch.Tensor]) -> None:
    """Copy the weights, one at a time, to huge pages, which spare each step many TLB misses."""
    sizes = [-(-weight.nbytes // 64) * 64 for weight in weights]
    if sum(sizes) < _HUGE_PAGE_BYTES:
        return
    region = mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # This system has none.
        region.madvise(mmap.MADV_HUGEPAGE)
    offset = 0
    for weight, size in zip(weights, sizes, strict=True):
        moved = torch.frombuffer(region, dtype=weight.dtype, count=weight.numel(), offset=offset)
        weight.data = moved.view(weight.shape).copy_(weight.data)
        offset += size
