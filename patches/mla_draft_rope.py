from types import ModuleType
from typing import Any

from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps


class MLADraftRope(Fix):
    """Leaves an MLA draft the RoPE that its config names. vLLM rebuilds it from `rope_scaling`,
    which silently loses the base of plain RoPE, or under transformers 5 takes it for YaRN."""

    module = "vllm.model_executor.models.deepseek_eagle3"
    upstream = "https://github.com/vllm-project/vllm/pull/51092"
    releases = Span(fixed="0.28")
    without = Consequence.LESS_SPEED

    def needed(self, module: ModuleType) -> bool:
        layer = module.DeepseekV2Eagle3DecoderLayer
        return "deepseek_yarn" in probes.constants_used(layer.__init__)

    def required_by(self, speculation: Speculation) -> bool:
        rope = speculation.draft_fields.get("rope_parameters") or {}
        return fields.is_mla(speculation.draft_fields) and rope.get("rope_type") == "default"

    @wraps("DeepseekV2MLAAttention", "vllm_config", "config")
    def with_own_rope(self, attention: Original, **kwargs: Any) -> Any:
        speculation = Speculation.from_config(kwargs["vllm_config"].speculative_config)
        if rope := speculation and speculation.draft_fields.get("rope_parameters"):
            kwargs["config"].rope_parameters = dict(rope)  # It is this layer's own config.
        return attention(**kwargs)
