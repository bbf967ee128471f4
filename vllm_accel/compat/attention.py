"""What an attention layer asks of a platform, and vLLM's list of backends."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from vllm_accel.compat.configs import Setup, name_of

Role = Literal["target", "draft"]

_DRAFT_TAGS = ("eagle_head", "draft_model", "dflash_head", "dspark_head", "medusa_head")
# A config does not say that its model has attention sinks.
_WITH_SINKS = ("gpt_oss",)


class Kind(Enum):
    DENSE = "dense"
    MLA = "MLA"
    SPARSE = "sparse"


@dataclass(frozen=True)
class Layer:
    kind: Kind = Kind.DENSE
    dtype: str = "bfloat16"
    cache_dtype: str = "auto"
    head_size: int | None = None
    heads: int | None = None
    """Query heads on one rank, where known."""
    sinks: bool = False
    sliding_window: bool = False
    causal: bool = True
    role: Role = "target"
    flag: str | None = None
    """The backend that vLLM's own configuration names for it."""
    options: Mapping[str, object] = field(default_factory=dict)
    """All that it tells vLLM's selector, for upstream's own validation."""
    draft_tag: str = "eagle_head"
    """What vLLM will call the model that it builds, where this is a predicted draft's layer."""

    @property
    def fp8_cache(self) -> bool:
        return self.cache_dtype.startswith("fp8")

    @classmethod
    def from_selector(cls, role: Role, flag: str | None, shape: Any, heads: int | None) -> "Layer":
        """`shape` is an AttentionSelectorConfig."""
        return cls(
            kind=Kind.SPARSE if shape.use_sparse else Kind.MLA if shape.use_mla else Kind.DENSE,
            dtype=str(shape.dtype).removeprefix("torch."),
            cache_dtype=shape.kv_cache_dtype or "auto",
            head_size=shape.head_size,
            heads=heads,
            sinks=shape.has_sink,
            sliding_window=getattr(shape, "has_sliding_window", False),
            causal=not getattr(shape, "use_non_causal", False),
            role=role,
            flag=flag,
            options=shape._asdict(),
        )

    @classmethod
    def being_built(cls, flag: Any, shape: Any, heads: int | None) -> "Layer":
        """From the arguments of `Platform.get_attn_backend_cls`."""
        return cls.from_selector(role_being_built(), name_of(flag), shape, heads)

    @classmethod
    def predicted(cls, setup: Setup, role: Role, draft_window: int | None = None) -> "Layer":
        """What a typical layer of that model will ask, as far as the configs tell."""
        import torch
        from vllm import envs
        from vllm.v1.attention.selector import AttentionSelectorConfig

        model, cache_dtype, flag = setup.target, setup.cache_dtype, setup.backend
        speculation, windowed, causal = setup.speculation, bool(model.window), True
        adaptive, tag = bool(speculation and speculation.adaptive), cls.draft_tag
        if role == "draft" and speculation:
            windowed, causal = (
                speculation.draft_windowed or bool(draft_window),
                speculation.draft_causal,
            )
            tag = f"{speculation.method}_head" if speculation.blocks else tag
            adaptive = adaptive and tag != "dspark_head"
            model, cache_dtype = speculation.draft or model, speculation.cache_dtype or cache_dtype
            flag = flag if setup.draft_inherits_backend else None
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
        layer = cls.from_selector(role, flag, AttentionSelectorConfig(**known), heads)
        return replace(layer, draft_tag=tag)

    def arguments(self) -> tuple[Any, Any, int | None]:
        """For upstream's `get_attn_backend_cls`."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
        from vllm.v1.attention.selector import AttentionSelectorConfig

        flag = self.flag and AttentionBackendEnum[self.flag]
        return flag, AttentionSelectorConfig(**self.options), self.heads


def role_being_built() -> Role:
    """vLLM tags the model that it is constructing, for the sake of its compile cache."""
    tag = getattr(sys.modules.get("vllm.compilation.backends"), "model_tag", None)
    return "draft" if tag in _DRAFT_TAGS else "target"


def block_sizes(backend: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes that a backend's kernels take exactly, and those whose multiples they take."""
    sizes = backend.get_supported_kernel_block_sizes()
    exact = tuple(size for size in sizes if isinstance(size, int))
    return exact, tuple(size.base for size in sizes if not isinstance(size, int)) if sizes else (1,)


def offer_to_flag(paths: Mapping[str, str]) -> None:
    """Let `--attention-backend` take these names, on the releases whose list is open."""
    from vllm.v1.attention.backends import registry

    names = registry.AttentionBackendEnum
    if not hasattr(names, "register"):
        return
    announcer = logging.getLogger(registry.__name__)  # a line a name, in every process
    was_disabled, announcer.disabled = announcer.disabled, True
    try:
        for name in paths.keys() - names.__members__.keys():
            registry.register_backend(name, paths[name])
    finally:
        announcer.disabled = was_disabled
