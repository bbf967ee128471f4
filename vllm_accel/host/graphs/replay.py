"""Keeps one graph for each shape of a model's input, and replays it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_accel.host.graphs import lowering
from vllm_accel.host.graphs.recording import Call, Recording, record, share_memory, tensors_in
from vllm_accel.kernels.host import steps
from vllm_accel.kernels.host.paged import RaggedBatch
from vllm_accel.log import get_logger

logger = get_logger(__name__)

# Past these, arithmetic outweighs Python, and shapes seldom repeat.
MAX_TOKENS = 64
MAX_TOKENS_PER_REQUEST = 16

Inputs = dict[str, torch.Tensor]


class Graph:
    """Runs of C++ steps, with torch between them for the operations that have no step."""

    def __init__(self, inputs: Inputs, recording: Recording) -> None:
        recording = share_memory(recording)
        self._inputs = inputs
        self._result = recording.result
        self._batch_layers: list[str] = []
        self._parts: list[Callable[[list[RaggedBatch]], None]] = []
        pending: list[steps.Step] = []
        for call in recording.calls:
            lowered = self._lower(call)
            if lowered is not None:
                pending += lowered
                continue
            if pending:
                self._parts.append(steps.Program(pending))
                pending = []
            self._parts.append(_in_torch(call))
        self._parts.append(steps.Program(pending))

    def _lower(self, call: Call) -> lowering.Steps:
        if call.name == lowering.ATTENTION:
            return lowering.attention(call, self._batch_layers)
        rule = lowering.RULES.get(call.name)
        return rule(call) if rule else None

    def __call__(self, inputs: Inputs, metadata: dict[str, RaggedBatch]) -> Any:
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor)
        batches = [metadata[layer] for layer in self._batch_layers]
        for part in self._parts:
            part(batches)
        return _cloned(self._result)


def _in_torch(call: Call) -> Callable[[list[RaggedBatch]], None]:
    places = tensors_in(call.result)

    def run(_: list[RaggedBatch]) -> None:
        result = call.op(*call.args, **call.kwargs)
        values = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
        for place, value in zip(places, values, strict=True):
            place.copy_(value)

    return run


def _cloned(result: Any) -> Any:
    """The next replay overwrites a graph's own tensors."""
    if isinstance(result, torch.Tensor):
        return result.clone()
    return type(result)(map(_cloned, result))


def with_graphs(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a model's forward, which must be fit for CUDA graphs, as all of vLLM's are."""
    graphs: dict[tuple[Any, ...], Graph] = {}
    recordable = True

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal recordable
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        metadata = get_forward_context().attn_metadata
        if args or not recordable or not _worth_a_graph(inputs, metadata):
            return forward(*args, **kwargs)
        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        if key in graphs:
            return graphs[key](inputs, metadata)

        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        recording = record(
            lambda: forward(**kwargs | inputs), whole={*lowering.RULES, lowering.ATTENTION}
        )
        if recording.obstacle:
            recordable = False
            logger.info("This model runs eagerly: graphs cannot replay %s.", recording.obstacle)
            return recording.result
        graphs[key] = Graph(inputs, recording)
        return _cloned(recording.result)

    return run


def _worth_a_graph(inputs: dict[str, Any], metadata: Any) -> bool:
    batch = next(iter(metadata.values()), None) if isinstance(metadata, dict) else None
    if not isinstance(batch, RaggedBatch) or not all(map(torch.is_tensor, inputs.values())):
        return False
    requests = batch.context_lengths.shape[0]
    return batch.slots.shape[0] <= min(MAX_TOKENS, MAX_TOKENS_PER_REQUEST * requests)
