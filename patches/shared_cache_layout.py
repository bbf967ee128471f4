from types import ModuleType
from typing import Any

from vllm_accel.findings import Refused
from vllm_accel.patching import Consequence, Fix, Original, Span, wraps


class SharedCacheLayout(Fix):
    """Keeps layers with different ROCm backends from overwriting each other in a shared KV cache.

    Beside sliding windows, vLLM gives one tensor to a layer of each cache group. Some backends keep
    all keys before all values, and others keep them block by block. The latter go by strides, so
    they get a view in the former's order, as in vLLM 0.25's model runner V2.
    """

    module = "vllm.v1.worker.gpu_worker"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.25.0/vllm/v1/worker/gpu/attn_utils.py"
    releases = Span(fixed="0.25")
    without = Consequence.WRONG_OUTPUT
    backends = ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN")
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        from vllm.v1.worker.gpu import attn_utils

        aligns = hasattr(attn_utils, "_align_mixed_attention_kv_cache_views")
        return hasattr(attn_utils, "_reshape_kv_cache") and not aligns

    @wraps("Worker.initialize_from_config", "kv_cache_config")
    def with_one_layout(self, allocate: Original, worker: Any, kv_cache_config: Any) -> None:
        from vllm.platforms import current_platform

        allocate(worker, kv_cache_config)
        if current_platform.is_rocm():
            layers = worker.vllm_config.compilation_config.static_forward_context
            for tensor in kv_cache_config.kv_cache_tensors:
                align({name: layers[name].kv_cache for name in tensor.shared_by})


def align(caches: dict[str, Any]) -> None:
    """Make a block id mean the same bytes in each layer's view of one tensor, or refuse."""
    # vLLM 0.18 keeps each view in a list, and a recurrent layer has a list of states.
    views = {name: cache[0] if isinstance(cache, list) else cache for name, cache in caches.items()}
    split = [name for name, view in views.items() if _has_keys_before_values(view)]
    for name in views.keys() - split if split else ():
        view = views[name]
        half = 0 if isinstance(view, list) else view.shape[2:].numel()  # one block's keys
        if not half or view.stride()[:2] != (2 * half, half):
            raise Refused(
                f"{name} and {split[0]} share KV cache memory in layouts that overwrite each "
                "other. Name the same attention backend for the target and the draft, or pass "
                "--disable-hybrid-kv-cache-manager."
            )
        # In place, because the model runner holds this view too.
        view.as_strided_(view.shape, (half, len(view) * half, *view.stride()[2:]))


def _has_keys_before_values(view: Any) -> bool:
    return not isinstance(view, list) and len(view) == 2 and 2 * view.stride(0) == view.numel()
