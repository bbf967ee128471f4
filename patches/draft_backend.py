from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.attention import role_being_built
from vllm_accel.patching import (
    Consequence,
    Fix,
    Misfit,
    Original,
    Speculation,
    probes,
    wraps,
)


class DraftBackend(Fix):
    """Lets the draft have another attention backend than a target of the same shape.

    vLLM remembers its choice by a layer's shape alone, and so would never ask about the draft.
    """

    module = "vllm.v1.attention.selector"
    upstream = "https://github.com/vllm-project/vllm/pull/47882"
    without = Consequence.LESS_SPEED
    precautionary = True

    _role: str = ""
    _speculative: object = None

    def probe(self, module: ModuleType) -> None:
        select = probes.defined_in(module, module.get_attn_backend)
        if "_cached_get_attn_backend" not in probes.names_used(select):
            raise Misfit("get_attn_backend no longer calls _cached_get_attn_backend")

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft

    @wraps("get_attn_backend", in_place=True)
    def for_each_model(self, select: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Empty vLLM's cache whenever something else that our choice depends on has changed."""
        from vllm.config import get_current_vllm_config_or_none
        from vllm.platforms import current_platform
        from vllm.v1.attention import selector

        speculative = getattr(get_current_vllm_config_or_none(), "speculative_config", None)
        changed = role_being_built() != self._role or speculative is not self._speculative
        if changed and hasattr(type(current_platform), "accel_card"):
            self._role, self._speculative = role_being_built(), speculative
            selector._cached_get_attn_backend.cache_clear()
        return select(*args, **kwargs)
