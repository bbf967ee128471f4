"""The device, its streams, its memory and HCCL.

Call `install` before vLLM is imported. The mapping of `npu` to the CPU holds in that thread, and
in forks of it.
"""

import os
from contextlib import nullcontext
from itertools import count

import torch
import torch.distributed as dist
import torch_npu  # noqa: F401
from torch.overrides import TorchFunctionMode

from tests.simulated.ascend_card import triton_ascend

CARD = torch.device("cpu", 0)  # Not equal to a tensor's own "cpu", so `.to(CARD)` copies.
MEMORY = 64 << 30
SOC_VERSIONS = {"A2": 220, "A3": 250, "A5": 260}
_free = count(MEMORY, -(1 << 20))


def install():
    _runtime()
    _collectives()
    _python_operators()
    triton_ascend.install()
    NpuIsCpu().__enter__()


class NpuIsCpu(TorchFunctionMode):
    """Transfers copy, as they do on a card, so that no host buffer aliases a device one."""

    # vllm-ascend narrows some inputs to bfloat16, whatever the model's type. A float32 engine is
    # for comparisons that rounding would blur.
    keeps_float32 = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.device:
            return _mapped(func(*args, **kwargs))
        if func is torch.Tensor.cpu:
            return args[0].clone()
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.is_pinned:  # torch would start the real driver to ask.
            return True
        if func is torch.mm and (dtype := kwargs.pop("out_dtype", None)):  # The CPU lacks it.
            args = [each.to(dtype) for each in args]
        if func is torch.Tensor.to:
            args = [_mapped(each) for each in args]
            if self.keeps_float32 and args[0].dtype is torch.float32:
                args = [torch.float32 if each is torch.bfloat16 else each for each in args]
        if "device" in kwargs:
            kwargs["device"] = _mapped(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _mapped(device):
    named = isinstance(device, str | torch.device) and str(device).startswith("npu")
    return CARD if named or type(device) is int else device


class Done:
    """A stream or an event. All work is over by the time that it has been queued."""

    def __init__(self, *args, **kwargs):
        pass

    record = wait = synchronize = wait_stream = wait_event = __init__

    def query(self):
        return True

    def record_event(self, event=None):
        return event or Done()


def use_generic_streams():
    """torch's own would be the CPU's, which has no events. Call this once torch is all imported."""
    torch.Stream = torch.Event = Done


def _runtime():
    stream = Done()
    answers = {
        "get_soc_version": SOC_VERSIONS[os.environ["SIMULATED_ASCEND_CHIP"]],
        "current_device": 0,
        "current_device_index": 0,
        "device_count": 1,
        "current_stream": stream,
        "default_stream": stream,
        "stream": nullcontext(),
        "is_current_stream_capturing": False,
        "is_available": True,
        "memory_stats": {},
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        **dict.fromkeys(
            ["set_device", "set_stream", "synchronize", "empty_cache", "reset_peak_memory_stats"]
        ),
    }
    for name, answer in answers.items():
        for module in (torch.npu, torch.accelerator):
            if hasattr(module, name):
                setattr(module, name, lambda *args, _answer=answer, **kwargs: _answer)
    torch.npu.mem_get_info = torch.accelerator.get_memory_info = _memory
    torch.version.cann = "9.0.0"
    torch.npu.Stream = torch.npu.Event = Done
    torch.Tensor.npu = lambda tensor, *args, **kwargs: tensor.clone()


def _memory(device=None):
    """Free and total. The worker insists that something was taken since it last asked."""
    return next(_free), MEMORY


def _collectives():
    """gloo for HCCL."""
    init, new = dist.init_process_group, dist.new_group

    def new_group(ranks, backend=None, pg_options=None, **kwargs):
        return new(ranks, backend="gloo", **kwargs)

    dist.init_process_group = lambda backend=None, **kwargs: init("gloo", **kwargs)
    dist.new_group = new_group
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda group, rank: f"group of rank {rank}"


def _python_operators():
    """What vLLM and vllm-ascend register for the NPU's dispatch key runs for the CPU's."""
    impl = torch.library.Library.impl

    def for_cpu(library, name, function, dispatch_key="", **kwargs):
        if library.ns != "vllm" or dispatch_key != "PrivateUse1":
            return impl(library, name, function, dispatch_key, **kwargs)

        def on_card(*args, **kwargs):
            with NpuIsCpu():  # A mode is off inside the call that it handles.
                return function(*args, **kwargs)

        return impl(library, name, on_card, "CPU", **kwargs)

    torch.library.Library.impl = for_cpu
