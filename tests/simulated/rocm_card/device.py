"""AMD cards made of the CPU: the device, its memory and graphs, and Triton's compiler.

Call `install` before vLLM is imported. It replaces parts of torch and of Triton.
"""

import os
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import wrapt

from tests.simulated.any_card import graphs, ranks, streams
from tests.simulated.any_card.operators import Card
from tests.simulated.rocm_card import rccl

MEMORY = 192 << 30
CARDS = 2


class OnTheCard(Card):
    device_type = "cuda"


def install():
    _runtime()
    _graphs()
    ranks.install()
    wrapt.register_post_import_hook(rccl.install, "vllm.distributed.device_communicators.pynccl")
    OnTheCard.run_python_operators("CUDA")
    _triton()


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
        "device_count": CARDS,
        "device_index": nullcontext(),
        "empty_cache": None,
        "empty_host_cache": None,
        "get_device_capability": (int(arch[3:-2]), int(arch[-2])),
        "get_device_properties": properties,
        "get_memory_info": (MEMORY, MEMORY),
        "max_memory_allocated": 0,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "memory_stats": defaultdict(int),
        "reset_peak_memory_stats": None,
        "set_device": None,
        "set_device_index": None,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, lambda *_, _answer=answer, **__: _answer)
    streams.install(torch, torch.cuda, torch.accelerator)
    torch.cuda.device = nullcontext
    torch.Tensor.record_stream = lambda *_: None
    torch.Tensor.is_cuda = True


def _graphs():
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
    torch.cuda.graph_pool_handle = lambda: (0, 1)
    torch.cuda.is_current_stream_capturing = lambda: bool(graphs.being_captured())
    wrapt.register_post_import_hook(
        lambda module: graphs.count_steps(module.Worker), "vllm.v1.worker.gpu_worker"
    )


def _triton():
    """The interpreter has no driver to ask, and nothing to time."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner

    target = GPUTarget("hip", os.environ["SIMULATED_ROCM_ARCH"], 64)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    Autotuner._bench = lambda *_, **__: [0.0]
