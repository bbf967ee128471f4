"""Predicts what a model's attention layers will ask of vLLM's backend selector."""

from dataclasses import replace

from vllm_accel import methods
from vllm_accel.compat.attention import Layer, Role
from vllm_accel.compat.configs import Setup

# A config does not say that its model has attention sinks.
_WITH_SINKS = ("gpt_oss",)


def predicted(setup: Setup, role: Role, draft_window: int | None = None) -> Layer:
    """Return a typical layer of the target or the draft, as far as the configs tell."""
    import torch
    from vllm import envs
    from vllm.v1.attention.selector import AttentionSelectorConfig

    model, cache_dtype, flag = setup.target, setup.cache_dtype, setup.backend
    speculation, method = setup.speculation, methods.used_by(setup.speculation)
    windowed, causal = bool(model.window), True
    adaptive = bool(speculation and speculation.adaptive)
    if role == "draft" and speculation:
        windowed = speculation.draft_windowed or bool(draft_window)
        causal, adaptive = method.is_causal(setup), adaptive and method is not methods.DSPARK
        model, cache_dtype = speculation.draft or model, speculation.cache_dtype or cache_dtype
        inherits = setup.draft_inherits_backend and method.inherits_backend(speculation)
        flag = flag if inherits else None
    text, mla, head_size = model.text_fields, model.mla, model.head_size
    if role == "draft" and text.get("kv_lora_rank") and not envs.VLLM_MLA_DISABLE:
        # vLLM's config does not see the MLA of every draft: Kimi's, for one.
        mla, head_size = True, text["kv_lora_rank"] + text.get("qk_rope_head_dim", 0)
    options = {
        "head_size": head_size,
        "dtype": getattr(torch, model.dtype),
        "kv_cache_dtype": cache_dtype,
        "block_size": setup.block_size,
        "use_mla": mla,
        "use_sparse": mla and bool(text.get("index_topk")),
        "has_sink": role == "target" and text["model_type"] in _WITH_SINKS,
        "has_sliding_window": windowed and not mla,
        "use_non_causal": not causal,
        "use_adaptive_verification": adaptive,
        "use_kv_connector": setup.kv_connector,
        "use_batch_invariant": getattr(envs, "VLLM_BATCH_INVARIANT", False),
        "use_dcp": setup.parallel.decode_context > 1,
    }
    known = {name: options[name] for name in options.keys() & AttentionSelectorConfig._fields}
    heads = model.heads and model.heads // setup.parallel.tensor
    layer = Layer.from_selector(role, flag, AttentionSelectorConfig(**known), heads)
    return replace(layer, draft_tag=method.model_tag())
