from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel.compat.attention import role_being_built
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Edits, Fix, Original, Speculation


class AscendTargetRope(Fix):
    """Keeps an MLA draft from replacing the rotary table of an MLA target.

    vllm-ascend has one table for all MLA layers, and the last model with YaRN scaling sets it.
    """

    module = "vllm_ascend.ops.rotary_embedding"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/6612"
    without = Consequence.WRONG_OUTPUT

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module, "_record_cos_and_sin_cache", partial(_unless_the_targets, module))

    def required_by(self, speculation: Speculation) -> bool:
        draft = speculation.draft_fields
        scaled = "factor" in (draft.get("rope_parameters") or draft.get("rope_scaling") or ())
        return speculation.target.mla and fields.is_mla(draft) and scaled


def _unless_the_targets(module: ModuleType, record: Original, *tables: Any) -> None:
    from vllm.config import get_current_vllm_config

    replaces = role_being_built() == "draft" and module._cos_cache is not None
    if not (replaces and get_current_vllm_config().speculative_config.target_model_config.use_mla):
        record(*tables)
