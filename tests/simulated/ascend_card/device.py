"""The device, its streams, its memory and HCCL.

Call `install` before vLLM is imported. The mapping of `npu` to the CPU holds in that thread, and
in forks of it.
"""

import os
from itertools import count

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

from tests.simulated.any_card import ranks, streams
from tests.simulated.any_card.operators import Card
from tests.simulated.ascend_card import graphs, triton_ascend

MEMORY = 64 << 30
SOC_VERSIONS = {"A2": 220, "A3": 250, "A5": 260}
_free = count(MEMORY, -(1 << 20))


def install():
    _runtime()
    streams.install(torch.npu, torch.accelerator)
    graphs.install()
    ranks.install()
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda group, rank: f"group of rank {rank}"
    NpuIsCpu.run_python_operators("PrivateUse1")
    triton_ascend.install()
    NpuIsCpu().__enter__()


class NpuIsCpu(Card):
    device_type = "npu"
    # vllm-ascend narrows some inputs to bfloat16, whatever the model's type. A float32 engine is
    # for comparisons that rounding would blur.
    keeps_float32 = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.mm and "out_dtype" in (kwargs or {}):
            func = _widening_mm
        if func is torch.Tensor.to and self.keeps_float32 and args[0].dtype is torch.float32:
            args = [torch.float32 if each is torch.bfloat16 else each for each in args]
        return super().__torch_function__(func, types, args, kwargs)


def _widening_mm(left, right, out_dtype):
    """The CPU lacks it."""
    return torch.mm(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype))


def use_generic_streams():
    """torch's own would be the CPU's, which has no events. Call this once torch is all imported."""
    streams.install(torch)


def _runtime():
    answers = {
        "get_soc_version": SOC_VERSIONS[os.environ["SIMULATED_ASCEND_CHIP"]],
        "current_device": 0,
        "current_device_index": 0,
        "device_count": 2,
        "is_available": True,
        "memory_stats": {},
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        **dict.fromkeys(["set_device", "empty_cache", "reset_peak_memory_stats"]),
    }
    for name, answer in answers.items():
        for module in (torch.npu, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, lambda *args, _answer=answer, **kwargs: _answer)
    torch.npu.mem_get_info = torch.accelerator.get_memory_info = _memory
    torch.version.cann = "9.0.0"
    torch.Tensor.npu = lambda tensor, *args, **kwargs: tensor.to("npu", *args[1:], **kwargs)


def _memory(device=None):
    """Free and total. The worker insists that something was taken since it last asked."""
    return next(_free), MEMORY
