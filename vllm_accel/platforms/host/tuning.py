"""Puts the C++ kernels into a loaded model."""

from typing import Any

import torch
from vllm.config import CompilationMode

from vllm_accel.compat.worker import has_kernel_registry
from vllm_accel.kernels.host import ops
from vllm_accel.log import get_logger
from vllm_accel.platforms.host.linear import use_native_products

logger = get_logger(__name__)


def replace_triton_kernels() -> None:
    """Keep the runner's bookkeeping and sampling out of Triton's interpreter."""
    if has_kernel_registry():
        from vllm_accel.platforms.host import fallbacks

        fallbacks.install()


def accelerate(runner: Any, models: list[torch.nn.Module]) -> None:
    """Give the target and its draft C++ kernels and graphs, once their weights have loaded."""
    if ops.NATIVE_ERROR:
        logger.warning(
            "vllm-accel's C++ kernels did not load (%s), so the host platform runs on torch "
            "alone, which is slower. To build them, install g++ and then vllm-accel again.",
            ops.NATIVE_ERROR,
        )
        return
    for model in models:
        use_native_products(model)
    compiled = runner.vllm_config.compilation_config.mode != CompilationMode.NONE
    if has_kernel_registry() and not runner.model_config.enforce_eager and not compiled:
        from vllm_accel.platforms.host import drafter
        from vllm_accel.platforms.host.graphs.replay import with_graphs

        for model in models:
            model.forward = with_graphs(model.forward)
        drafter.take_over(runner.speculator)
