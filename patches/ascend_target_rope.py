from typing import Any

from vllm_accel import methods
from vllm_accel.compat.attention import role_being_built
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps


class AscendTargetRope(Fix):
    """Keeps an MLA draft from replacing the rotary table of an MLA target.

    vllm-ascend has one table for all MLA layers, and the last model with YaRN scaling sets it.
    """

    module = "vllm_ascend.ops.rotary_embedding"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/6612"
    without = Consequence.WRONG_OUTPUT

    def required_by(self, speculation: Speculation) -> bool:
        draft = speculation.draft_fields
        scaled = "factor" in (draft.get("rope_parameters") or draft.get("rope_scaling") or ())
        own_table = methods.drafts_with_mla(speculation) and not speculation.draft_in_target
        return speculation.target.mla and own_table and scaled

    @wraps("_record_cos_and_sin_cache")
    def unless_it_is_the_targets(self, record: Original, *tables: Any) -> None:
        from vllm.config import get_current_vllm_config
        from vllm_ascend.ops.rotary_embedding import _cos_cache

        if role_being_built() == "draft" and _cos_cache is not None:
            speculative = get_current_vllm_config().speculative_config
            if speculative.target_model_config.use_mla:
                return
        record(*tables)
