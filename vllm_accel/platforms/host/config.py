"""The engine settings that suit a CPU."""

from typing import TYPE_CHECKING

from vllm_accel.compat.configs import chosen

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def apply_defaults(config: "VllmConfig") -> None:
    """Fill in what the user left open, before vLLM does so for a GPU."""
    from vllm.config import CompilationMode

    # Inductor takes minutes on a small machine, and needs a compiler at run time.
    if chosen(config.compilation_config.mode) is None:
        config.compilation_config.mode = CompilationMode.NONE


def enforce_limits(config: "VllmConfig") -> None:
    """Turn off what needs a device."""
    if config.lora_config is not None:
        raise ValueError(
            "The host platform has no LoRA kernels. Merge the adapter into the model, "
            "or use an accelerator."
        )
    # vLLM's other scheduler sends a pipeline its drafts before the token that they follow.
    if config.speculative_config is None or config.parallel_config.pipeline_parallel_size == 1:
        config.scheduler_config.async_scheduling = False
    config.parallel_config.disable_custom_all_reduce = True
    config.compilation_config.cudagraph_capture_sizes = []
    if config.model_config is not None:
        config.model_config.disable_cascade_attn = True
