"""Turns recorded operations into C++ steps. A rule gives None for a case that C++ lacks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_accel.kernels.host import steps
from vllm_accel.kernels.host.ops import FLOAT_TYPES
from vllm_accel.platforms.host.attention import HostAttentionImpl
from vllm_accel.platforms.host.graphs.recording import Call

Steps = list[steps.Step] | None

ATTENTION = "vllm::unified_attention_with_output"
_ARITHMETIC = ("add", "sub", "mul", "neg", "silu")


def _fit(*tensors: Any) -> bool:
    """Whether all are tensors of one float type, whose rows are dense."""
    return all(
        isinstance(tensor, torch.Tensor)
        and tensor.dtype == tensors[0].dtype
        and tensor.dtype in FLOAT_TYPES
        and tensor.stride()[-1:] == (1,)
        for tensor in tensors
    )


def _pointwise(op: str, out: torch.Tensor, a: Any, b: Any = None) -> Steps:
    operands = [a] if b is None else [a, b]
    if not _fit(out, *operands) or any(x.shape[-1] != out.shape[-1] for x in operands):
        return None
    return [steps.pointwise(op, a, b, out)]


def _arithmetic(op: str, call: Call) -> Steps:
    if len(call.args) > 2 or call.kwargs:  # such as alpha
        return None
    return _pointwise(op, call.result, *call.args)


def _cat(call: Call) -> Steps:
    parts = [part for part in call.args[0] if part.numel()]
    if call.kwargs or not parts or not _fit(call.result, *parts):
        return None
    dimension = call.args[1] if len(call.args) > 1 else 0
    places = call.result.split([part.shape[dimension] for part in parts], dimension)
    return [steps.pointwise("copy", a, None, b) for a, b in zip(parts, places, strict=True)]


def _gather(table: torch.Tensor, indices: torch.Tensor, out: torch.Tensor) -> Steps:
    if table.dim() != 2 or not _fit(table, out) or not indices.is_contiguous():
        return None
    return [steps.gather_rows(table, indices.view(-1), out.view(-1, table.shape[1]))]


def _index_select(call: Call) -> Steps:
    table, dimension, indices = call.args
    return _gather(table, indices, call.result) if dimension == 0 else None


def _linear(call: Call) -> Steps:
    x, weight, bias = call.args
    return [steps.linear(x, weight, bias, call.result)] if _fit(x, weight) else None


def _rms_norm(call: Call) -> Steps:
    x, weight, epsilon, *options = call.args
    if any(options) or call.kwargs or not _fit(x, weight, call.result):
        return None
    return [steps.rms_norm(x, None, weight, epsilon, call.result, None)]


def _add_rms_norm(call: Call) -> Steps:
    x, residual, weight, epsilon, *options = call.args
    if any(options) or call.kwargs or not _fit(x, residual, weight, *call.result):
        return None
    return [steps.rms_norm(x, residual, weight, epsilon, *call.result)]


def _attention(batch_layers: list[str], call: Call) -> Steps:
    """Lower attention, and add to `batch_layers` one layer's name for each distinct batch."""
    query, key, value, out, encoded_name = call.args[:5]
    name = getattr(encoded_name, "value", encoded_name)
    context = get_forward_context()
    layer = context.no_compile_layers[name]
    impl = layer.impl
    if type(impl) is not HostAttentionImpl or not _fit(query, key, value, out):
        return None
    if impl.scoring.slopes is not None:  # ALiBi runs in torch, which reads the live batch.
        return None
    batches = [id(context.attn_metadata[known]) for known in [*batch_layers, name]]
    batch = batches.index(batches[-1])
    if batch == len(batch_layers):
        batch_layers.append(name)
    cache = impl.split(layer.kv_cache)
    store = [steps.store_kv(key, value, cache, batch)] if impl.owns_cache else []
    return [*store, steps.attention(query, cache, batch, impl.scoring, out)]


def rules(batch_layers: list[str]) -> dict[str, Callable[[Call], Steps]]:
    """Return the rule for each operation, for one graph."""
    return {
        **{f"aten::{op}": partial(_arithmetic, op) for op in _ARITHMETIC},
        "aten::empty": lambda call: [],
        "aten::clone": lambda call: _pointwise("copy", call.result, call.args[0]),
        "aten::copy_": lambda call: _pointwise("copy", *call.args[:2]),
        "aten::cat": _cat,
        "aten::embedding": lambda call: _gather(call.args[0], call.args[1], call.result),
        "aten::index_select": _index_select,
        "vllm_accel::argmax": lambda call: [steps.argmax(call.args[0], call.result)],
        "vllm_accel::linear": _linear,
        "vllm_ir::rms_norm": _rms_norm,
        "vllm_ir::fused_add_rms_norm": _add_rms_norm,
        ATTENTION: partial(_attention, batch_layers),
    }
