"""Triton's interpreter, made to run vLLM's kernels as an AMD card would."""

import torch
import triton.language as tl
import wrapt
from triton.runtime import interpreter

from tests.simulated.any_card import graphs
from tests.simulated.rocm_card.attention import quantised
from vllm_accel.platforms.host import interpreter as host


def prepare():
    """As on the host, and with a card's rounding to AMD's fp8, where -0 is the code of NaN."""
    capability = torch.cuda.get_device_capability
    host.prepare()
    torch.cuda.get_device_capability = capability
    convert = interpreter._convert_float

    def to_fp8(data, source, target, rounding):
        if target.name != "fp8e4b8":
            return convert(data, source, target, rounding)
        values = torch.tensor(data.view(source.name.replace("fp", "float")))
        return quantised(values, torch.float8_e4m3fnuz, 1).view(torch.uint8).numpy()

    interpreter._convert_float = to_fp8
    tl.float8e4b8.to_ir = lambda builder: builder.get_fp8e4b8_ty()  # Triton 3.6 leaves it out.
    _patch_once_a_launch(interpreter.InterpretedFunction)
    graphs.capture_triton()
    wrapt.register_post_import_hook(_widen_tiles, "vllm.model_executor.layers.fused_moe.fused_moe")


def _widen_tiles(fused_moe):
    """The interpreter takes as long over a small tile of weights as over a large one."""

    def widened(default_config, _, args, kwargs):
        return default_config(*args, **kwargs) | {"BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128}

    wrapt.wrap_function_wrapper(fused_moe, "get_default_config", widened)


def _patch_once_a_launch(kernel):
    """The interpreter spends a third of its time patching Triton's language again in each call."""
    launch, call, patched = kernel.run, kernel.__call__, set()

    def run(function, *args, **kwargs):
        patched.clear()
        return launch(function, *args, **kwargs)

    def call_within(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    kernel.run, kernel.__call__ = run, call_within
