"""Runs a function and notes the torch operations that it makes."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.ir.op import IrOp, enable_torch_wrap

_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}


@dataclass(frozen=True)
class Call:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def name(self) -> str:
        """Such as `aten::add`, without the overload."""
        return self.op._schema.name


@dataclass(frozen=True)
class Recording:
    calls: list[Call]
    result: Any
    obstacle: str | None  # the first operation that a replay would get wrong


def record(function: Callable[[], Any], whole: Container[str]) -> Recording:
    """Operations named in `whole` are noted as they are. Others are taken apart if they can be."""
    recorder = _Recorder(whole)
    with enable_torch_wrap(), recorder:
        result = function()
    if not all(map(torch.is_tensor, tree_leaves(result))):  # such as a pipeline stage's
        return Recording(recorder.calls, result, f"a result of type {type(result).__name__}")
    return Recording(recorder.calls, result, recorder.obstacle)


class _Recorder(TorchDispatchMode):
    def __init__(self, whole: Container[str]) -> None:
        super().__init__()
        self.whole = whole
        self.calls: list[Call] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op._schema.name not in self.whole:
            with self:
                if op.namespace == "vllm_ir":
                    return IrOp.registry[op._opname].impls["native"].impl_fn(*args, **kwargs)
                parts = op.decompose(*args, **kwargs)
            if parts is not NotImplemented:
                return parts
            if op.namespace != "aten" or _UNREPEATABLE.intersection(op.tags):
                self.obstacle = self.obstacle or str(op)
        if op is torch.ops.aten.lift_fresh.default:  # a literal, which later steps may write to
            op = torch.ops.aten.clone.default
        result = op(*args, **kwargs)
        # A view needs no replay, since no address ever changes.
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.calls.append(Call(op, args, kwargs, result))
        return result


def share_memory(recording: Recording) -> Recording:
    """Give each temporary the memory of one that is no longer needed, so that they stay cached."""
    last_use = {}
    for index, call in enumerate(recording.calls):
        for storage in _storages((call.args, call.kwargs, call.result)):
            last_use[storage.data_ptr()] = index
    for storage in _storages(recording.result):
        last_use[storage.data_ptr()] = len(recording.calls)

    homes: dict[int, torch.UntypedStorage] = {}
    vacant: dict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size
    leaving = defaultdict(list)  # by the index of the last call that needs them
    for index, call in enumerate(recording.calls):
        operands = {storage.data_ptr() for storage in _storages((call.args, call.kwargs))}
        for storage in _storages(call.result):
            address, size = storage.data_ptr(), storage.nbytes()
            if size and address not in operands and address not in homes:
                homes[address] = vacant[size].pop() if vacant[size] else storage
                leaving[last_use[address]].append(homes[address])
        for storage in leaving.pop(index, ()):
            vacant[storage.nbytes()].append(storage)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        home = homes.get(tensor.untyped_storage().data_ptr())
        if home is None:
            return tensor
        return tensor.new_empty(0).set_(
            home, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    calls = [
        Call(call.op, *tree_map_only(torch.Tensor, move, (call.args, call.kwargs, call.result)))
        for call in recording.calls
    ]
    return Recording(calls, tree_map_only(torch.Tensor, move, recording.result), recording.obstacle)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors_in(tree))
