from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.compat.attention import role_being_built
from vllm_accel.patching import Consequence, Edits, Fix, Misfit, Speculation, probes


class DraftBackend(Fix):
    """Lets the draft have another attention backend than a target of the same shape.

    vLLM remembers its choice by a layer's shape alone, and so would never ask about the draft.
    """

    module = "vllm.v1.attention.selector"
    upstream = "https://github.com/vllm-project/vllm/pull/47882"
    without = Consequence.LESS_SPEED
    precautionary = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        cached = module._cached_get_attn_backend
        if "_cached_get_attn_backend" not in probes.names_used(module.get_attn_backend):
            raise Misfit("get_attn_backend no longer calls _cached_get_attn_backend")
        edits.replace(module, "_cached_get_attn_backend", _PerModelCache(cached))

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft or bool(
            settings.DRAFT_ATTENTION_BACKEND.text()
        )


class _PerModelCache:
    """Empties vLLM's cache whenever something else that our choice depends on has changed."""

    def __init__(self, cached: Any) -> None:
        self._cached, self.cache_clear = cached, cached.cache_clear
        self._context: object = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.platforms import current_platform

        if type(current_platform).__module__.startswith("vllm_accel."):
            speculative = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
            context = role_being_built(), id(speculative)
            if context != self._context:
                self._context, self._keep_id_taken = context, speculative
                self.cache_clear()
        return self._cached(*args, **kwargs)
