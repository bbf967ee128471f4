"""An AMD card made of the CPU: the device, its streams and memory, RCCL and Triton's compiler.

Call `install` before vLLM is imported. It replaces parts of torch and of Triton.
"""

import os
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

CARD = torch.device("cpu", 0)  # Not equal to a tensor's own "cpu", so `.to(CARD)` copies.
MEMORY = 192 << 30


def install():
    _runtime()
    _collectives()
    _python_operators()
    _triton()


class OnTheCard(TorchFunctionMode):
    """Within it, `cuda` is the CPU. Transfers copy, so no host buffer aliases a device one."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.device:
            return _mapped(func(*args, **kwargs))
        if func in (torch.Tensor.cpu, torch.Tensor.cuda):
            return args[0].clone()
        if func is torch.Tensor.to:
            args = [_mapped(each) for each in args]
        if "device" in kwargs:
            kwargs["device"] = _mapped(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return func(*args, **kwargs)


def _mapped(device):
    named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return CARD if named or type(device) is int else device


class Done(nullcontext):
    """A stream or an event. All work is over by the time that it has been queued."""

    device = CARD
    cuda_stream = 0

    def __init__(self, *_, **__):
        super().__init__()

    def wait(self, *_):
        pass

    def query(self):
        return True

    record = record_event = synchronize = wait_event = wait_stream = wait


def _runtime():
    arch = os.environ["SIMULATED_ROCM_ARCH"]
    properties = SimpleNamespace(
        name=f"AMD {arch}",
        gcnArchName=arch,
        total_memory=MEMORY,
        multi_processor_count=304,
        warp_size=64,
    )
    answers = {
        "current_device": 0,
        "current_device_index": 0,
        "current_stream": Done(),
        "device_count": 1,
        "device_index": Done(),
        "empty_cache": None,
        "empty_host_cache": None,
        "get_device_capability": (int(arch[3:-2]), int(arch[-2])),
        "get_device_properties": properties,
        "get_memory_info": (MEMORY, MEMORY),
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "memory_stats": defaultdict(int),
        "reset_peak_memory_stats": None,
        "set_device": None,
        "set_device_index": None,
        "set_stream": None,
        "stream": Done(),
        "synchronize": None,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, lambda *_, _answer=answer, **__: _answer)
    torch.Event = torch.Stream = torch.cuda.Event = torch.cuda.Stream = torch.cuda.device = Done
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.is_pinned = lambda _: True
    torch.Tensor.record_stream = Done.wait
    torch.Tensor.is_cuda = True


def _collectives():
    """gloo for RCCL."""
    init, new = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda backend=None, device_id=None, **rest: init("gloo", **rest)
    dist.new_group = lambda ranks, backend=None, **rest: new(ranks, backend="gloo", **rest)


def _python_operators():
    """What vLLM registers for the card's dispatch key runs for the CPU's."""
    impl = torch.library.Library.impl

    def for_cpu(library, name, function, dispatch_key="", **options):
        moved = library.ns.startswith("vllm") and dispatch_key == "CUDA"
        return impl(library, name, function, "CPU" if moved else dispatch_key, **options)

    torch.library.Library.impl = for_cpu


def _triton():
    """The interpreter has no driver to ask, and nothing to time."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner

    target = GPUTarget("hip", os.environ["SIMULATED_ROCM_ARCH"], 64)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    Autotuner._bench = lambda *_, **__: [0.0]
