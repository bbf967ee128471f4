"""Runs a function and notes the torch operations that it makes."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.ir.op import IrOp, enable_torch_wrap

from vllm_accel.kernels.host import ops

_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}


class Obstacle(Exception):
    """Names what a replay would get wrong."""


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


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    """The calls that a function makes. Their tensors hold nothing of use until they are replayed.

    Operations named in `whole` are noted as they are. Others are taken apart if they can be.
    """

    def __init__(self, function: Callable[[], Any], whole: Container[str]) -> None:
        super().__init__()
        self.whole, self.memory = whole, _Memory()
        self.calls: list[Call] = []
        with enable_torch_wrap(), self:
            result = function()
        if not all(map(torch.is_tensor, tree_leaves(result))):  # such as a pipeline stage's
            raise Obstacle(f"a result of type {type(result).__name__}")
        self.result = self.memory.moved(result)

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
                raise Obstacle(str(op))
        if op is torch.ops.aten.lift_fresh.default:  # a literal, which later steps may write to
            op = torch.ops.aten.clone.default
        if op is ops.linear:  # Only its shape matters, and computing it would take long.
            result = args[0].new_zeros(len(args[0]), len(args[1]))
        else:
            result = op(*args, **kwargs)
        # A view needs no replay, since no address ever changes.
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.memory.house(tensors_in(result), operands=tensors_in((args, kwargs)))
            self.calls.append(Call(op, *self.memory.moved((args, kwargs, result))))
        return result


class _Memory:
    """Gives each temporary the home of one that has been freed, so that they stay cached."""

    def __init__(self) -> None:
        self.constants: list[torch.Tensor] = []  # the operands that no call made
        self._homes: dict[int, torch.UntypedStorage] = {}  # by the id of a living storage
        self._vacant: dict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size

    def house(self, results: Iterable[torch.Tensor], operands: Iterable[torch.Tensor]) -> None:
        reused = {id(operand.untyped_storage()) for operand in operands}
        for result in results:
            storage = result.untyped_storage()
            if id(storage) in reused or id(storage) in self._homes:
                continue
            # Integers may be indices, so they must never meet another tensor's leavings.
            vacant = self._vacant[storage.nbytes()] if result.is_floating_point() else []
            self._homes[id(storage)] = vacant.pop() if vacant else storage.clone()
            weakref.finalize(storage, self._leave, id(storage), vacant)

    def _leave(self, key: int, vacant: list[torch.UntypedStorage]) -> None:
        vacant.append(self._homes.pop(key))

    def moved(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, self._at_home, tree)

    def _at_home(self, tensor: torch.Tensor) -> torch.Tensor:
        home = self._homes.get(id(tensor.untyped_storage()))
        if home is None:
            self.constants.append(tensor)
            return tensor
        return tensor.new_empty(0).set_(
            home, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
