"""Puts vLLM's config into the terms of the memory estimate, and the estimate into words."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.attention import Kind, Role
from vllm_accel.compat.configs import Setup
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.plan.device import Device
from vllm_accel.plan.layers import predicted
from vllm_accel.plan.plan import Plan
from vllm_accel.tools.check import memory, weights
from vllm_accel.tools.check.memory import GIB, Cache, Deployment, State, Weights
from vllm_accel.tools.check.report import Capacity, Memory, Report

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WINDOWED = ("sliding_attention", "chunked_attention")
_RECURRENT = ("linear_attention", "mamba", "conv")


def with_estimate(
    report: Report,
    config: "VllmConfig",
    source: Source | None,
    headers: dict[str, TensorInfo],
    limit: float | None,
    request_len: int | None,
    quantization_flag: str | None,
) -> Report:
    """Add the memory on one device, the capacity, and what would make the model fit."""
    model = config.model_config
    planned = _deployment(config, source, headers, report.plan)
    sums = Memory(
        weights_gib=_gib(planned.weights_on_a_device()),
        kv_cache_gib=_gib(planned.cache_on_a_device()),
        reserve_gib=_gib(memory.RESERVE),
        available_gib=_gib(limit) if limit else None,
        tokens=planned.length,
        basis="tensor headers" if headers else "config",
        fits=planned.fits(limit) if limit else None,
    )
    report = replace(report, memory=sums).finding(*_compare_pages(planned))
    quantization = quantization_flag or model.quantization
    if quantization and not headers and not weights.size_is_stated(source, model):
        guess = (
            f"The config does not tell how large the {quantization} weights are, so they are "
            "counted as not quantised, which is too much. Name the checkpoint's folder instead."
        )
        report = report.finding(note("quantization-unknown", guess))
        if not sums.fits:
            return replace(report, memory=replace(sums, fits=None))
    if limit and not sums.fits:
        report = _too_large(report, planned, sums, limit)
    if not (limit or planned.cache_bytes):
        return report
    length = min(request_len or model.max_model_len, model.max_model_len)
    return replace(report, capacity=_capacity(replace(planned, length=length), limit))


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


def _deployment(
    config: "VllmConfig", source: Source | None, headers: dict[str, TensorInfo], plan: Plan
) -> Deployment:
    model, parallel = config.model_config, config.parallel_config
    target = weights.from_headers(headers, model) if headers else weights.from_config(source, model)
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
        deployment = replace(deployment, state=_recurrent_state(config), draft_length=length)
    if speculation is None or speculation.draft is None:
        return deployment
    draft_model = config.speculative_config.draft_model_config
    cache = _cache(config, "draft", draft_model)
    if speculation.draft_in_target:  # Its config is the target's, layers and all.
        modules = speculation.draft_fields.get("n_predict") or 1
        cache = replace(cache, full_layers=modules, windowed_layers=0)
        draft = weights.mtp_head(headers, model, target)
    else:
        size = plan.draft.weight_bytes
        draft = Weights(size) if size else weights.from_config(None, draft_model)
    return replace(deployment, draft=draft, draft_cache=cache, draft_whole=plan.draft.unsharded)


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


def _too_large(report: Report, planned: Deployment, sums: Memory, limit: float) -> Report:
    values = {
        "--max-model-len": planned.longest_length(limit),
        "--tensor-parallel-size": planned.smallest_tensor_parallel_size(limit),
    }
    remedies = tuple((flag, str(value)) for flag, value in values.items() if value)
    way_out = " or ".join(map(" ".join, remedies))
    fixed = planned.cache_bytes
    cache = f", of which --kv-cache-memory-bytes gives the cache {_gib(fixed)} GiB" if fixed else ""
    too_large = refusal(
        "memory-short",
        f"By estimate the model does not fit. A device needs {sums.weights_gib} GiB for weights, "
        f"{sums.kv_cache_gib} GiB for one request of {planned.length:,} tokens and "
        f"{sums.reserve_gib} GiB in reserve, but has {sums.available_gib} GiB{cache}. "
        f"Use {way_out or 'more devices (--pipeline-parallel-size), or a quantised target'}.",
    )
    return replace(report, remedies=remedies).finding(too_large)


def _cache(config: "VllmConfig", role: Role, model: "ModelConfig") -> Cache:
    layer, text = predicted(Setup.from_config(config), role), model.hf_text_config
    depth = model.get_total_num_hidden_layers()
    window = getattr(text, "attention_chunk_size", None) or model.get_sliding_window() or 0
    kinds = getattr(text, "layer_types", None) or [_WINDOWED[0] if window else "full"] * depth
    cached = [kind for kind in kinds[:depth] if kind not in _RECURRENT]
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


def _recurrent_state(config: "VllmConfig") -> State:
    """Ask the model's class for a request's state, which is empty if the class does not say."""
    from vllm import ModelRegistry

    model = config.model_config
    model_class, _ = ModelRegistry.resolve_model_cls(model.architectures, model)
    if not hasattr(model_class, "get_mamba_state_shape_from_config"):
        return State()
    shapes = model_class.get_mamba_state_shape_from_config(config)
    dtypes = model_class.get_mamba_state_dtype_from_config(config)
    layer = sum(math.prod(s) * d.itemsize for s, d in zip(shapes, dtypes, strict=False))
    ranks, cache = config.parallel_config.tensor_parallel_size, config.cache_config
    # Prefix caching keeps the state at a block's end beside the live one.
    copies = 2 if cache.enable_prefix_caching else 1
    block_size = cache.block_size or State.block_size
    return State(_recurrent_layers(config), layer * ranks, copies, block_size)


def _recurrent_layers(config: "VllmConfig") -> int:
    model, parallel = config.model_config, config.parallel_config
    text, depth = model.hf_text_config, model.get_total_num_hidden_layers()
    for field in ("layer_types", "layers_block_type"):
        if count := sum(kind in _RECURRENT for kind in (getattr(text, field, None) or ())[:depth]):
            return count
    with suppress(ValueError):
        attending = model.get_num_layers_by_block_type(parallel, "attention")
        return depth - attending * parallel.pipeline_parallel_size or depth
    return depth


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
