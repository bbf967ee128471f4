"""Puts the C++ kernels into a loaded model."""

from importlib.util import find_spec

import torch
from vllm.config import CompilationMode, VllmConfig

from vllm_accel.host.linear import use_native_products
from vllm_accel.kernels.host import ops
from vllm_accel.log import get_logger

logger = get_logger(__name__)

# Older lines can neither replace a Triton kernel nor name a norm as one operation.
_CAN_TUNE = find_spec("vllm.triton_utils.dispatcher") is not None


def replace_triton_kernels() -> None:
    """Keep the runner's bookkeeping and sampling out of Triton's interpreter."""
    if _CAN_TUNE:
        from vllm_accel.host import stand_ins

        stand_ins.install()


def accelerate(models: list[torch.nn.Module], config: VllmConfig) -> None:
    """Call on the target and its draft, after their weights have loaded."""
    if ops.NATIVE_ERROR:
        logger.warning(
            "vllm-accel's C++ kernels did not load (%s), so the host platform runs on torch "
            "alone, which is slower. To build them, install g++ and then vllm-accel again.",
            ops.NATIVE_ERROR,
        )
        return
    eager = config.model_config.enforce_eager
    compiled = config.compilation_config.mode != CompilationMode.NONE
    for model in models:
        use_native_products(model)
        if _CAN_TUNE and not eager and not compiled:
            from vllm_accel.host.graphs.replay import with_graphs

            model.forward = with_graphs(model.forward)  # type: ignore[method-assign]
