"""Binds torch tensors to the C++ steps of csrc/step.h. Importing fails if that was not built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from vllm_accel.kernels.host import _native  # type: ignore[attr-defined]
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring

Step = Any
Tensor = torch.Tensor


def _view(tensor: Tensor | None) -> Any:
    return None if tensor is None else _native.Tensor(to_dlpack(tensor))


class Program:
    """Steps that run in order. Those of attention name a batch by its index in `batches`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._native = _native.Program(steps)

    def __call__(self, batches: Sequence[RaggedBatch] = ()) -> None:
        self._native.run([_batch(batch) for batch in batches], torch.get_num_threads())


def _batch(batch: RaggedBatch) -> Any:
    return _native.Batch(
        _view(batch.query_starts),
        _view(batch.context_lengths),
        _view(batch.block_table),
        _view(batch.slots),
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Step:
    return _native.linear(_view(x), _view(weight), _view(bias), _view(out))


def store_kv(key: Tensor, value: Tensor, cache: PagedCache, batch: int) -> Step:
    return _native.store_kv(_view(key), _view(value), _view(cache.keys), _view(cache.values), batch)


def attention(query: Tensor, cache: PagedCache, batch: int, scoring: Scoring, out: Tensor) -> Step:
    return _native.attention(
        _view(query),
        _view(cache.keys),
        _view(cache.values),
        _view(out),
        batch,
        scoring.scale,
        scoring.window,
        scoring.soft_cap,
        _view(scoring.sinks),
    )


def pointwise(op: str, a: Tensor, b: Tensor | None, out: Tensor) -> Step:
    """`op` is copy, neg or silu of `a`, or add, sub or mul of both. Operands broadcast to `out`."""
    # C++ loops fastest over the last two dimensions, so those of size one go first.
    shape = out.shape
    order = [*sorted(range(len(shape) - 1), key=shape.__getitem__), -1]

    def arranged(tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        return _view(torch.atleast_2d(tensor.expand(shape).permute(order)))

    return _native.pointwise(_native.Pointwise[op], arranged(a), arranged(b), arranged(out))


def rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    out: Tensor,
    total: Tensor | None,
) -> Step:
    """With a residual, normalises `x + residual` and writes that sum to `total`."""
    return _native.rms_norm(
        _view(x), _view(residual), _view(weight), epsilon, _view(out), _view(total)
    )


def argmax(x: Tensor, out: Tensor) -> Step:
    return _native.argmax(_view(x), _view(out))


def gather_rows(table: Tensor, indices: Tensor, out: Tensor) -> Step:
    return _native.gather_rows(_view(table), _view(indices), _view(out))
