"""A worker and its model runner, as each release has them."""

from typing import Any

import torch

from vllm_accel.compat.configs import uses_runner_v2


def has_kernel_registry() -> bool:
    """Say whether a platform can replace Triton kernels, as it can from 0.35.

    The registry's first forms do not count, since they drop a launch's grid.
    """
    try:
        from vllm.triton_utils import dispatcher
    except ImportError:
        return False
    return hasattr(dispatcher, "override_kernel_heuristics")


def model_runner(worker: Any) -> Any:
    """Build the model runner, V1 or V2, that vLLM would give this worker on a GPU."""
    if uses_runner_v2(worker.vllm_config):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    else:
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner
    return GPUModelRunner(worker.vllm_config, worker.device)


def draft_model(runner: Any) -> torch.nn.Module | None:
    if hasattr(runner, "get_draft_model"):
        return runner.get_draft_model()
    proposer = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    return getattr(proposer, "model", None)


def longest_request_bytes(worker: Any, spare_blocks: int) -> int:
    """Return the size of the KV cache that one request of the greatest length takes."""
    if hasattr(worker, "get_kv_cache_layer_configs"):
        layers = [(layer, layer.spec) for layer in worker.get_kv_cache_layer_configs().values()]
    else:
        layers = [(spec, spec) for spec in worker.get_kv_cache_spec().values()]
    return sum(
        layer.max_memory_usage_bytes(worker.vllm_config) + spare_blocks * spec.page_size_bytes
        for layer, spec in layers
    )


def no_compilation_time() -> object:
    from vllm.v1.worker import worker_base

    times = getattr(worker_base, "CompilationTimes", None)
    return times(language_model=0.0, encoder=0.0) if times else 0.0
