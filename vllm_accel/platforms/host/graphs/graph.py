"""A recording, made fit to replay for any number of tokens and requests.

It is recorded on inputs padded to sizes that nothing else in the model has. So those sizes show
which dimensions of each tensor count tokens or requests, and a replay skips the rows not in use.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from vllm_accel.kernels.host import steps
from vllm_accel.kernels.host.paged import RaggedBatch
from vllm_accel.platforms.host.graphs import lowering
from vllm_accel.platforms.host.graphs.recording import Call, Obstacle, Recording, tensors_in

Inputs = dict[str, torch.Tensor]
InUse = Mapping[int, int]
"""From a padded size to the true one."""
Part = Callable[[list[RaggedBatch], InUse], None]


class Graph:
    """Runs of C++ steps, with torch between them for the operations that have no step."""

    def __init__(self, forward: Callable[..., Any], padded: Inputs, in_use: InUse) -> None:
        """Record `forward` on the padded inputs, or raise Obstacle."""
        recording = Recording(lambda: forward(**padded), {*lowering.RULES, lowering.ATTENTION})
        inputs = {tensor.untyped_storage().data_ptr() for tensor in padded.values()}
        for tensor in recording.memory.constants:
            if in_use.keys() & tensor.shape and tensor.untyped_storage().data_ptr() not in inputs:
                raise Obstacle(f"a constant of shape {list(tensor.shape)}")

        self._inputs, self._result = padded, recording.result
        self._batch_layers: list[str] = []
        self._parts: list[steps.Program | Call] = []
        pending: list[steps.Step] = []
        for call in recording.calls:
            lowered = self._lower(call)
            if lowered is not None:
                pending += lowered
                continue
            self._parts += [steps.Program(pending), call] if pending else [call]
            pending = []
        self._parts.append(steps.Program(pending))
        calls = (part for part in self._parts if isinstance(part, Call))
        self._whole = {id(call) for call in calls if not _can_skip_rows(call, in_use)}
        self._cut_to = functools.lru_cache(maxsize=8)(self._cut)

    def _lower(self, call: Call) -> lowering.Steps:
        if call.name == lowering.ATTENTION:
            return lowering.attention(call, self._batch_layers)
        rule = lowering.RULES.get(call.name)
        return rule(call) if rule else None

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
