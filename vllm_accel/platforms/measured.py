"""Finds the result that `vllm-accel tune` stored for an engine's config."""

import functools
import os
from pathlib import Path
from typing import Any

from vllm_accel import settings
from vllm_accel.log import get_logger
from vllm_accel.platforms.describe import installed_version
from vllm_accel.platforms.detect import ascend_device
from vllm_accel.spec_decode import tuned
from vllm_accel.spec_decode.tuned import Key, Measured, UnusableResult

logger = get_logger(__name__)

PACKAGES = (
    *("vllm-accel", "vllm", "torch", "triton"),
    *("amd-aiter", "aiter", "pytorch-triton-rocm", "triton-rocm"),
    *("vllm-ascend", "torch-npu", "triton-ascend"),
)
AITER_FLAGS = ("VLLM_ROCM_USE_AITER", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT")  # as prefixes


def folder() -> Path:
    from vllm import envs

    named = settings.TUNING_DIR.text()
    return Path(named).expanduser() if named else Path(envs.VLLM_CACHE_ROOT, "accel")


def find(config: Any) -> Measured | None:
    """Only under Eagle3: without it, vLLM behaves as it did."""
    speculative = getattr(config, "speculative_config", None)
    if speculative is None or speculative.method != "eagle3" or not os.path.isdir(folder()):  # noqa: PTH112
        return None
    try:
        return tuned.load(folder(), key(config))
    except UnusableResult as error:
        _warn_once(f"{error}, so it is ignored. Run `vllm-accel tune` to replace it.")
        return None


def key(config: Any) -> Key:
    """The same in the API server and in each worker, and without initialising the device."""
    from vllm import envs
    from vllm.platforms import current_platform

    speculative, parallel = config.speculative_config, config.parallel_config
    target = speculative.target_model_config
    flags = [name for name in envs.environment_variables if name.startswith(AITER_FLAGS)]
    setup = {
        "device": _device_name(current_platform),
        "target": _shape(target),
        "draft": _shape(speculative.draft_model_config),
        "tensor_parallel": parallel.tensor_parallel_size,
        "pipeline_parallel": parallel.pipeline_parallel_size,
        "decode_context_parallel": parallel.decode_context_parallel_size,
        "expert_parallel": parallel.enable_expert_parallel,
        # The replicas of a dense model are engines of their own.
        "data_parallel": parallel.data_parallel_size if target.is_moe else 1,
        # Sparse MLA renames fp8 as it loads.
        "cache_dtype": str(config.cache_config.cache_dtype).removesuffix("_ds_mla"),
        "aiter": {name: getattr(envs, name) for name in flags if current_platform.is_rocm()},
    }
    return Key(setup, _versions())


def _device_name(platform: Any) -> str:
    if platform.device_type == "npu":  # vllm-ascend's own answer would initialise the device
        return ascend_device().name
    try:
        return platform.get_device_name()
    except Exception:  # Under WSL, or where no card is visible. Each library fails in its own way.
        return platform.device_name


def _shape(model: Any) -> dict[str, Any]:
    text = model.hf_text_config
    return {
        "layers": model.get_total_num_hidden_layers(),
        "hidden_size": model.get_hidden_size(),
        "intermediate_size": str(getattr(text, "intermediate_size", None)),
        "heads": getattr(text, "num_attention_heads", None),
        "kv_heads": model.get_total_num_kv_heads(),
        "head_size": model.get_head_size(),
        "experts": model.get_num_experts(),
        "vocabulary": getattr(text, "draft_vocab_size", None) or model.get_vocab_size(),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
    }


@functools.cache
def _versions() -> dict[str, str]:
    return {name: str(found) for name in PACKAGES if (found := installed_version(name))}


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
