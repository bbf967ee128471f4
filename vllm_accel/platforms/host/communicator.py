"""Takes tokens to the experts of other data-parallel ranks, and brings the results back."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dp_group, get_ep_group
from vllm.distributed.device_communicators.base_device_communicator import (
    All2AllManagerBase,
    DeviceCommunicatorBase,
)
from vllm.forward_context import get_forward_context


class HostCommunicator(DeviceCommunicatorBase):
    """The base class moves no tokens, so each would silently miss the other ranks' experts.

    Both directions are an all-reduce, because gloo gathers only parts of equal size.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:  # Model runner V2 asks it whether it survives the loss of a rank.
            self.all2all_manager = All2AllManagerBase(self.cpu_group)

    def dispatch_router_logits(
        self, hidden: Tensor, logits: Tensor, is_sequence_parallel: bool = False, *_: Any
    ) -> tuple[Tensor, Tensor]:
        group, own, total = _rows(is_sequence_parallel)

        def gathered(part: Tensor) -> Tensor:
            whole = torch.zeros(total, *part.shape[1:], dtype=part.dtype)
            whole[own] = part
            return group.all_reduce(whole)

        return gathered(hidden), gathered(logits)

    def combine(self, hidden: Tensor, is_sequence_parallel: bool = False) -> Tensor:
        group, own, _ = _rows(is_sequence_parallel)
        return group.all_reduce(hidden)[own]


def _rows(is_sequence_parallel: bool) -> tuple[Any, slice, int]:
    """Return the ranks that share their tokens, the rows of this rank, and the number of all."""
    group = get_ep_group() if is_sequence_parallel else get_dp_group()
    sizes = get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank()
    start = sum(sizes[: group.rank_in_group])
    return group, slice(start, start + sizes[group.rank_in_group]), sum(sizes)
