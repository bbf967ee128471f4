from types import ModuleType

from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Edits, Fix, Span, Speculation
from vllm_accel.runtime import eagle31


class MLADraftEagle31(Fix):
    """Gives an MLA draft `fc_norm`, `norm_output` and any number of aux states."""

    module = "vllm.model_executor.models.deepseek_eagle3"
    upstream = "https://github.com/vllm-project/vllm/pull/46488"
    releases = Span(fixed="0.23")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        return eagle31.lacking(module.Eagle3DeepseekV2ForCausalLM)

    def apply(self, module: ModuleType, edits: Edits) -> None:
        eagle31.add_to(module.Eagle3DeepseekV2ForCausalLM, edits)

    def required_by(self, speculation: Speculation) -> bool:
        return eagle31.used_by(speculation) and fields.is_mla(speculation.draft_fields)
