"""Puts vLLM's config into the terms of the memory estimate, and the estimate into words."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.attention import Kind, Role
from vllm_accel.compat.configs import Setup
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.plan.device import Device
from vllm_accel.plan.layers import predicted
from vllm_accel.plan.plan import Plan
from vllm_accel.tools.check import memory, recurrent, weights
from vllm_accel.tools.check.memory import GIB, Cache, Deployment, Weights
from vllm_accel.tools.check.report import Capacity, Memory

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WINDOWED = ("sliding_attention", "chunked_attention")


@dataclass(frozen=True)
class Estimate:
    memory: Memory | None = None
    findings: tuple[Finding, ...] = ()
    remedies: dict[str, int] = field(default_factory=dict)
    """The flags that would make it fit, each enough alone."""
    capacity: Capacity | None = None


def estimate(
    config: "VllmConfig",
    source: Source | None,
    headers: dict[str, TensorInfo],
    plan: Plan,
    limit: float | None,
    request_len: int | None = None,
    quantization: str | None = None,
) -> Estimate:
    """Estimate the memory on one device. `quantization` is the value of that flag."""
    model = config.model_config
    loaded = weights.from_headers(headers, model) if headers else weights.from_config(source, model)
    speculation = Setup.from_config(config).speculation
    draft = Weights(plan.draft.weight_bytes) if plan.draft.weight_bytes else None
    if speculation and speculation.draft_in_target:
        draft = weights.mtp_head(headers, model, loaded)
    planned = replace(_deployment(config, loaded, draft), draft_whole=plan.draft.unsharded)
    judged = _judge(planned, limit, "tensor headers" if headers else "config")
    quantization = quantization or model.quantization
    if quantization and not headers and not weights.size_is_stated(source, model):
        guess = note(
            "quantization-unknown",
            f"The config does not tell how large the {quantization} weights are, so they are "
            "counted as not quantised, which is too much. Name the checkpoint's folder instead.",
        )
        if judged.memory and judged.memory.fits is False:
            return Estimate(replace(judged.memory, fits=None), (guess,))
        judged = replace(judged, findings=(*judged.findings, guess))
    if not (limit or planned.cache_bytes):
        return judged
    length = min(request_len or model.max_model_len, model.max_model_len)
    return replace(judged, capacity=_capacity(replace(planned, length=length), limit))


def _capacity(planned: Deployment, limit: float | None) -> Capacity:
    """Count tokens as vLLM logs them: the requests that fit, times their length."""
    requests, plain = planned.requests(limit), planned.without_the_draft().requests(limit)
    return Capacity(
        request_tokens=planned.length,
        kv_cache_tokens=int(requests * planned.length),
        requests=int(requests),
        kv_cache_tokens_without_draft=int(plain * planned.length),
        requests_without_draft=int(plain),
        draft_weights_gib=_gib(planned.draft_on_a_device()),
        state_mib=round(planned.state_on_a_device() / (1 << 20), 2),
        replicas=planned.data_parallel,
    )


def _deployment(config: "VllmConfig", target: Weights, draft: Weights | None) -> Deployment:
    model, parallel = config.model_config, config.parallel_config
    fits_itself = getattr(model, "original_max_model_len", None) == -1
    deployment = Deployment(
        target,
        _cache(config, "target", model),
        query_heads=getattr(model.hf_text_config, "num_attention_heads", 0),
        length=memory.LENGTH_STEP if fits_itself else model.max_model_len,
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        data_parallel=parallel.data_parallel_size,
        prefill_context_parallel=parallel.prefill_context_parallel_size,
        decode_context_parallel=parallel.decode_context_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
        redundant_experts=parallel.eplb_config.num_redundant_experts or 0,
        offloaded=config.offload_config.uva.cpu_offload_gb * GIB,
        cache_bytes=config.cache_config.kv_cache_memory_bytes,
    )
    speculation = Setup.from_config(config).speculation
    if model.is_hybrid or model.is_attention_free:
        length = speculation.tokens if speculation else 0
        deployment = replace(deployment, state=recurrent.state(config), draft_length=length)
    if speculation is None or speculation.draft is None:
        return deployment
    draft_model = config.speculative_config.draft_model_config
    cache = _cache(config, "draft", draft_model)
    if speculation.draft_in_target:  # Its config is the target's, layers and all.
        modules = speculation.draft_fields.get("n_predict") or 1
        cache = replace(cache, full_layers=modules, windowed_layers=0)
    return replace(
        deployment, draft=draft or weights.from_config(None, draft_model), draft_cache=cache
    )


def budget(
    config: "VllmConfig", device: Device | None, here: bool, stated_gib: float | None = None
) -> float | None:
    """Return the bytes that vLLM may use on one device, or None if its memory is not known."""
    from vllm.platforms import current_platform

    total = (stated_gib or (device and device.memory_gib) or 0) * GIB or None
    if total is None and here:
        with suppress(Exception):  # Each vendor's library fails in its own way.
            total = current_platform.get_device_total_memory()
        if total and current_platform.device_type == "cpu":
            total //= config.parallel_config.world_size
    if not total:
        return None
    cache, share = config.cache_config, config.cache_config.gpu_memory_utilization
    # Where vLLM leaves the share open, it grows the cache into whatever a GPU has free.
    if cache.kv_cache_memory_bytes or (share is None and device and device.vendor == "rocm"):
        return total
    return total * (share or cache.resolved_gpu_memory_utilization)


def _judge(planned: Deployment, limit: float | None, basis: str) -> Estimate:
    fits = planned.fits(limit) if limit else None
    sums = Memory(
        weights_gib=_gib(planned.weights_on_a_device()),
        kv_cache_gib=_gib(planned.cache_on_a_device()),
        reserve_gib=_gib(memory.RESERVE),
        available_gib=_gib(limit) if limit else None,
        tokens=planned.length,
        basis=basis,
        fits=fits,
    )
    findings = tuple(_compare_pages(planned))
    if fits or not limit:
        return Estimate(sums, findings)
    remedies = {
        "--max-model-len": planned.longest_length(limit),
        "--tensor-parallel-size": planned.smallest_tensor_parallel_size(limit),
    }
    usable = {flag: value for flag, value in remedies.items() if value}
    way_out = " or ".join(f"{flag} {value}" for flag, value in usable.items())
    fixed = planned.cache_bytes
    cache = f", of which --kv-cache-memory-bytes gives the cache {_gib(fixed)} GiB" if fixed else ""
    too_large = refusal(
        "memory-short",
        f"By estimate the model does not fit. A device needs {sums.weights_gib} GiB for weights, "
        f"{sums.kv_cache_gib} GiB for one request of {planned.length:,} tokens and "
        f"{sums.reserve_gib} GiB in reserve, but has {sums.available_gib} GiB{cache}. "
        f"Use {way_out or 'more devices (--pipeline-parallel-size), or a quantised target'}.",
    )
    return Estimate(sums, (*findings, too_large), usable)


def _cache(config: "VllmConfig", role: Role, model: "ModelConfig") -> Cache:
    layer, text = predicted(Setup.from_config(config), role), model.hf_text_config
    depth = model.get_total_num_hidden_layers()
    window = getattr(text, "attention_chunk_size", None) or model.get_sliding_window() or 0
    kinds = getattr(text, "layer_types", None) or [_WINDOWED[0] if window else "full"] * depth
    cached = [kind for kind in kinds[:depth] if kind not in recurrent.KINDS]
    windowed = sum(kind in _WINDOWED for kind in cached) if window else 0
    if model.is_hybrid and len(cached) == depth:  # It marks its layers in a way of its own.
        with suppress(ValueError):
            in_one_stage = model.get_num_layers_by_block_type(config.parallel_config, "attention")
            cached = cached[: in_one_stage * config.parallel_config.pipeline_parallel_size]
    if model.is_attention_free:
        cached = []
    if config.scheduler_config.disable_hybrid_kv_cache_manager and windowed < len(cached):
        windowed = 0
    width = 1 if layer.fp8_cache else model.dtype.itemsize
    latent = layer.kind is not Kind.DENSE
    return Cache(
        full_layers=len(cached) - windowed,
        windowed_layers=windowed,
        window=window + config.scheduler_config.max_num_batched_tokens,
        heads=1 if latent else model.get_total_num_kv_heads(),
        head_bytes=(layer.head_size or 0) * width * (1 if latent else 2),
    )


def _compare_pages(planned: Deployment) -> Iterator[Finding]:
    """Note pages that do not divide each other, since vLLM gives all layers one page size."""
    target, draft = planned.cache, planned.draft_cache
    small, large = sorted(cache.page(planned.tensor_parallel) for cache in (target, draft))
    if target.windowed_layers and small and large % small:
        yield note(
            "cache-pages-differ",
            f"A token takes {target.page(planned.tensor_parallel):.0f} bytes in a layer of the "
            f"target and {draft.page(planned.tensor_parallel):.0f} in the draft's. Neither divides "
            "the other, so vLLM may be unable to lay out the cache beside windowed layers. "
            "If so, pass --disable-hybrid-kv-cache-manager.",
        )


def _gib(size: float) -> float:
    return math.ceil(size / GIB * 10) / 10
