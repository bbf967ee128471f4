"""What an attention layer asks of a platform, and vLLM's list of backends."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal

from vllm_accel.compat.configs import name_of

Role = Literal["target", "draft"]

_DRAFT_TAGS = ("eagle_head", "draft_model", "dflash_head", "dspark_head", "medusa_head")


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
    def being_built(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> "Layer":
        """Read the arguments of `Platform.get_attn_backend_cls`."""
        flag = name_of(selected_backend)
        return cls.from_selector(role_being_built(), flag, attn_selector_config, num_heads)

    def arguments(self) -> tuple[Any, Any, int | None]:
        """Return the arguments for upstream's `get_attn_backend_cls`."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum
        from vllm.v1.attention.selector import AttentionSelectorConfig

        flag = self.flag and AttentionBackendEnum[self.flag]
        return flag, AttentionSelectorConfig(**self.options), self.heads


def role_being_built() -> Role:
    """Tell which model is being built. vLLM tags the model for its compile cache."""
    tag = getattr(sys.modules.get("vllm.compilation.backends"), "model_tag", None)
    return "draft" if tag in _DRAFT_TAGS else "target"


def built_layers(config: Any) -> list[tuple[str, Layer]]:
    """List the name of each attention layer's backend, with the little that the layer shows."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    names, built = {member.value: member.name for member in AttentionBackendEnum}, []
    for module in config.compilation_config.static_forward_context.values():
        backend = getattr(module, "attn_backend", None)
        if name := backend and names.get(f"{backend.__module__}.{backend.__name__}"):
            windowed = bool(getattr(module, "sliding_window", None))
            built.append((name, Layer(role=role_being_built(), sliding_window=windowed)))
    return built


def block_sizes(backend: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes that a backend takes exactly, and those whose multiples it takes."""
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
