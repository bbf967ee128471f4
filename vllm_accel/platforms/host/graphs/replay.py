"""Runs a model's forward pass as a graph, whenever one fits its input.

A graph replays for any number of tokens and requests. It is recorded on inputs padded to sizes that
nothing else in the model has. So those sizes show which dimensions of each tensor count tokens or
requests, and a replay skips the rows not in use.
"""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from vllm_accel.kernels.host import steps
from vllm_accel.kernels.host.paged import RaggedBatch
from vllm_accel.log import get_logger
from vllm_accel.platforms.host.graphs import lowering
from vllm_accel.platforms.host.graphs.recording import Call, Obstacle, Recording, tensors_in

logger = get_logger(__name__)

# The sizes that graphs are recorded at: primes, which no model has among its dimensions. The larger
# graph holds a server's whole step, but takes seconds to record, so it waits for a long prompt.
TOKENS, REQUESTS = (263, 2053), 269

Inputs = dict[str, torch.Tensor]
InUse = Mapping[int, int]
"""From a padded size to the true one."""
Part = Callable[[list[RaggedBatch], InUse], None]
Layout = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]
"""The name, padded shape and type of each input."""


class Graph:
    """Runs of C++ steps, with torch between them for the operations that have no step."""

    def __init__(self, forward: Callable[..., Any], padded: Inputs, in_use: InUse) -> None:
        """Record `forward` on the padded inputs, or raise Obstacle."""
        self._batch_layers: list[str] = []
        rules = lowering.rules(self._batch_layers)
        recording = Recording(lambda: forward(**padded), rules)
        inputs = {tensor.untyped_storage().data_ptr() for tensor in padded.values()}
        for tensor in recording.memory.constants:
            if in_use.keys() & tensor.shape and tensor.untyped_storage().data_ptr() not in inputs:
                raise Obstacle(f"a constant of shape {list(tensor.shape)}")

        self._inputs, self._result = padded, recording.result
        self._parts: list[steps.Program | Call] = []
        pending: list[steps.Step] = []
        while not tensors_in(self._result) and recording.calls[-1].name != lowering.ATTENTION:
            recording.calls.pop()  # A pass without a result only fills the cache.
        for call in recording.calls:
            lowered = rules[call.name](call) if call.name in rules else None
            if lowered is not None:
                pending += lowered
                continue
            self._parts += [steps.Program(pending), call] if pending else [call]
            pending = []
        self._parts.append(steps.Program(pending))
        calls = (part for part in self._parts if isinstance(part, Call))
        self._whole = {id(call) for call in calls if not _can_skip_rows(call, in_use)}
        self._cut_to = functools.lru_cache(maxsize=8)(self._cut)

    def _cut(self, *sizes: tuple[int, int]) -> tuple[Inputs, list[Part], Any]:
        in_use = dict(sizes)
        parts = [
            _in_torch(part, {} if id(part) in self._whole else in_use)
            if isinstance(part, Call)
            else part
            for part in self._parts
        ]
        return _used(self._inputs, in_use), parts, _used(self._result, in_use)

    def __call__(self, inputs: Inputs, in_use: InUse, metadata: Mapping[str, RaggedBatch]) -> Any:
        places, parts, result = self._cut_to(*in_use.items())
        for name, tensor in inputs.items():
            places[name].copy_(tensor)
        batches = [metadata[layer] for layer in self._batch_layers]
        for part in parts:
            part(batches, in_use)
        return _mapped(torch.clone, result)  # The next replay overwrites a graph's own tensors.


def with_graphs(
    forward: Callable[..., Any], for_each_request: Container[str] = ()
) -> Callable[..., Any]:
    """Wrap a model's forward, which must be fit for CUDA graphs, as all of vLLM's are.

    Its inputs have a row for each token, apart from those named in `for_each_request`.
    """
    graphs: dict[Layout, Graph | None] = {}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = {name: value for name, value in kwargs.items() if value is not None}
        metadata = get_forward_context().attn_metadata
        fit = None if args else _fit(inputs, for_each_request, metadata)
        if fit:
            layout, in_use = fit
            if layout not in graphs:
                graphs[layout] = _record(functools.partial(forward, **kwargs), layout, in_use)
            if graph := graphs[layout]:
                return graph(inputs, in_use, metadata)
        return forward(*args, **kwargs)

    return run


def _fit(
    inputs: dict[str, Any], for_each_request: Container[str], metadata: Any
) -> tuple[Layout, InUse] | None:
    batches = list(metadata.values()) if isinstance(metadata, dict) else []
    if not batches or not all(isinstance(b, RaggedBatch) and b.causal for b in batches):
        return None
    batch = batches[0]
    tokens, requests = batch.slots.shape[0], batch.context_lengths.shape[0]
    padded_tokens = next((size for size in TOKENS if size > tokens), None)
    if padded_tokens is None:
        return None
    layout, in_use = [], {padded_tokens: tokens}
    for name, tensor in inputs.items():
        if not (torch.is_tensor(tensor) and tensor.dim()):
            return None
        padded, rows = (REQUESTS, requests) if name in for_each_request else (padded_tokens, tokens)
        shape = list(tensor.shape)
        counting = -1 if name == "positions" else 0  # M-RoPE has three rows of them.
        if shape[counting] != rows or rows >= padded:
            return None
        shape[counting], in_use[padded] = padded, rows
        layout.append((name, tuple(shape), tensor.dtype))
    return tuple(layout), in_use


def _record(forward: Callable[..., Any], layout: Layout, in_use: InUse) -> Graph | None:
    padded: Inputs = {name: torch.zeros(shape, dtype=dtype) for name, shape, dtype in layout}
    try:
        return Graph(forward, padded, in_use)
    # The latter, for one, from a model whose own buffers are too short for the padding.
    except (Obstacle, RuntimeError) as obstacle:
        logger.info("This model runs eagerly, since a graph cannot replay it: %s", obstacle)
        return None


def _can_skip_rows(call: Call, in_use: InUse) -> bool:
    """Try the call on the rows in use. It fails if the padded size is among its arguments."""
    args, kwargs, places = _used((call.args, call.kwargs, tensors_in(call.result)), in_use)
    try:
        values = tensors_in(call.op(*args, **kwargs))
    except (IndexError, RuntimeError):
        return False
    return [tensor.shape for tensor in values] == [tensor.shape for tensor in places]


def _in_torch(call: Call, in_use: InUse) -> Part:
    args, kwargs, places = _used((call.args, call.kwargs, tensors_in(call.result)), in_use)

    def run(*_: Any) -> None:
        result = call.op(*args, **kwargs)
        values = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
        for place, value in zip(places, values, strict=True):
            place.copy_(value)

    return run


def _used(tree: Any, in_use: InUse) -> Any:
    return _mapped(lambda x: x[tuple(slice(in_use.get(size)) for size in x.shape)], tree)


def _mapped(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Map over the tensors, several times quicker than torch's tree_map does."""
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: _mapped(function, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(function, branch) for branch in tree)
    return tree
