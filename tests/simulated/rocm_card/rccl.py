"""RCCL, as vLLM's own binding of it offers it, over gloo."""

import torch
import torch.distributed as dist

from tests.simulated.any_card.graphs import kernel


def install(pynccl):
    pynccl.PyNcclCommunicator = Communicator


class Communicator:
    available, disabled, nccl_version = True, False, 22000

    def __init__(self, group, device, library_path=None):
        self.group, self.device = group, device
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)

    @kernel
    def all_reduce(self, source, result=None, op=dist.ReduceOp.SUM, stream=None):
        result = source.clone() if result is None else result.copy_(source)
        dist.all_reduce(result, op, self.group)
        return result

    @kernel
    def all_gatherv(self, result, source, sizes=None, stream=None):
        for rank, part in enumerate(self._parts(result, sizes)):
            if rank == self.rank:
                part.copy_(source.reshape_as(part))
            self.broadcast(part, rank)

    @kernel
    def reduce_scatterv(self, result, source, sizes=None, stream=None):
        result.copy_(self._parts(self.all_reduce(source), sizes)[self.rank])

    all_gather, reduce_scatter = all_gatherv, reduce_scatterv

    @kernel
    def broadcast(self, tensor, src, stream=None):
        dist.broadcast(tensor, group=self.group, group_src=src)

    @kernel
    def send(self, tensor, dst, stream=None):
        dist.send(tensor, group=self.group, group_dst=dst)

    @kernel
    def recv(self, tensor, src, stream=None):
        dist.recv(tensor, group=self.group, group_src=src)

    def group_start(self):
        pass

    group_end = destroy = group_start

    def _parts(self, tensor, sizes):
        return tensor.split(sizes) if sizes else torch.chunk(tensor, self.world_size)
