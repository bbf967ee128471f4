"""Binds torch tensors to the C++ steps of csrc/step.h. Importing fails if that was not built."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from vllm_accel.kernels.host import _native  # type: ignore[attr-defined]
from vllm_accel.kernels.host.paged import PagedCache, RaggedBatch, Scoring

Step = Any
Tensor = torch.Tensor


def _view(tensor: Tensor | None) -> Any:
    return None if tensor is None else _native.Tensor(to_dlpack(tensor))


def _rows(tensor: Tensor | None) -> Any:
    """With its longest dimension first, the last aside. In a graph, that one counts the tokens."""
    if tensor is None:
        return None
    tensor = tensor[(None,) * (3 - tensor.dim())]
    # C++ loops fastest over the last two dimensions, so the next longest goes there.
    *others, longest = sorted(range(tensor.dim() - 1), key=tensor.size)
    return _view(tensor.permute(longest, *others, -1))


class Program:
    """Steps that run in order. Those of attention name a batch by its index in `batches`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._native = _native.Program(steps)

    def __call__(
        self, batches: Sequence[RaggedBatch] = (), in_use: Mapping[int, int] | None = None
    ) -> None:
        """With `in_use={8: 3}`, each step whose tensors have 8 rows computes only the first 3."""
        self._native.run([*map(_batch, batches)], in_use or {}, torch.get_num_threads())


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
    a, b = a.expand(out.shape), None if b is None else b.expand(out.shape)
    return _native.pointwise(_native.Pointwise[op], _rows(a), _rows(b), _rows(out))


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
        _rows(x), _rows(residual), _view(weight), epsilon, _rows(out), _rows(total)
    )


def argmax(x: Tensor, out: Tensor) -> Step:
    return _native.argmax(_view(x), _view(out))


def gather_rows(table: Tensor, indices: Tensor, out: Tensor) -> Step:
    return _native.gather_rows(_view(table), _view(indices), _view(out))
