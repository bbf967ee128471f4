"""The platform that runs vLLM's engine on the CPU."""

import platform
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import psutil
import torch
import wrapt
from vllm.logger import init_logger
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_accel import settings
from vllm_accel.compat.configs import chosen
from vllm_accel.platforms import own_backends
from vllm_accel.platforms.base import AccelPlatform
from vllm_accel.platforms.host import interpreter
from vllm_accel.platforms.host.card import CARD, HostCard

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(f"vllm.{__name__}")


class HostPlatform(AccelPlatform, Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    # vLLM asks Ray for a device for each worker. Ray's are only counted: `ray start --num-gpus=2`.
    ray_device_key = "GPU"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    ray_noset_device_env_vars: ClassVar = ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    def __init__(self) -> None:
        interpreter.enable()

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        _default_to_sync_scheduling()
        # Without a parser an engine is being configured, which only the first process does.
        if parser is None and settings.PLATFORM.value() == "auto":
            logger.warning_once(
                "No accelerator was found, so vllm-accel runs vLLM on this machine's CPU. "
                "If a card should be here, run `vllm-accel doctor`. Set %s=host to confirm "
                "the CPU, or %s=off to refuse it.",
                settings.PLATFORM.name,
                settings.PLATFORM.name,
                scope="process",
            )

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        # Inductor takes minutes on a small machine, and needs a compiler at run time.
        if chosen(vllm_config.compilation_config.mode) is None:
            vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def adjust_config(cls, vllm_config: "VllmConfig") -> None:
        """Turn off what needs a device."""
        if vllm_config.lora_config is not None:
            raise ValueError(
                "The host platform has no LoRA kernels. Merge the adapter into the model, "
                "or use an accelerator."
            )
        parallel = vllm_config.parallel_config
        parallel.disable_custom_all_reduce = True
        vllm_config.compilation_config.cudagraph_capture_sizes = []
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_accel.platforms.host.worker.HostWorker"

    @classmethod
    def default_backend(
        cls, selected_backend: object, attn_selector_config: Any, num_heads: object = None
    ) -> str:
        return own_backends.HOST["HOST_MLA" if attn_selector_config.use_mla else "HOST_ATTN"]

    @classmethod
    def accel_card(cls) -> HostCard:
        return CARD

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_accel.platforms.host.communicator.HostCommunicator"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return f"{platform.machine()} CPU"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: object = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """Name no cores, since NIXL's connector would confine the whole worker to a few of them."""
        return []

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """torch.manual_seed has covered the CPU."""

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are built for CUDA."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_runner_kv_caches_multi_layer(cls) -> None:
        """vLLM's own runner binds a cache to each attention layer by name."""


@cache
def _default_to_sync_scheduling() -> None:
    """Leave async scheduling off unless it is asked for: a CPU has no device to overlap with.

    vLLM fills in its own default before it calls the platform, so this wraps an earlier step.
    """
    from vllm_accel.plan import policy

    def first(step: Callable[..., None], config: "VllmConfig", args: Any, kwargs: Any) -> None:
        # The other scheduler sends a pipeline its drafts before the token that they follow.
        needed = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
        for_another_card = (check := policy.dry_run()) and check.absent
        if config.scheduler_config.async_scheduling is None and not (needed or for_another_card):
            config.scheduler_config.async_scheduling = False
        step(*args, **kwargs)

    wrapt.wrap_function_wrapper("vllm.config", "VllmConfig.try_verify_and_update_config", first)
