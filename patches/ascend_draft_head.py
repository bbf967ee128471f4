from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps


class AscendDraftHead(Fix):
    """Gives the target's `lm_head` to an Eagle3 draft that has none, as vLLM does. vllm-ascend
    leaves that head uninitialised, so almost nothing is accepted."""

    module = "vllm_ascend.spec_decode.eagle_proposer"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.23.0.post1/"
        "vllm_ascend/spec_decode/llm_base_proposer.py#L456"
    )
    releases = Span(fixed="0.24")
    without = Consequence.LESS_SPEED
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        share = module.AscendEagleProposer._maybe_share_lm_head
        return "has_own_lm_head" not in probes.names_used(share)

    def required_by(self, speculation: Speculation) -> bool:
        eagle3 = methods.used_by(speculation) is methods.EAGLE3
        return eagle3 and fields.has_whole_vocabulary(speculation.draft_fields)

    @wraps("AscendEagleProposer._maybe_share_lm_head")
    def lend_first(self, share: Original, proposer: Any, target: Any) -> None:
        """Lend the head first, because the vendor's method may wrap the draft for its graphs."""
        from vllm_accel.plan.apply import plan_of
        from vllm_accel.runtime.capture.decoder import language_model_of

        plan = plan_of(proposer.vllm_config)
        if plan and plan.draft.lacks_head:
            proposer.model.lm_head = (
                getattr(target, "lm_head", None) or language_model_of(target).lm_head
            )
        share(proposer, target)
