from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps


class AscendDraftHead(Fix):
    """Gives the target's `lm_head` to exactly those drafts and MTP heads that have none, as vLLM
    does. vllm-ascend leaves Eagle3's and MTP's uninitialised, and overwrites DFlash's and
    EAGLE's."""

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
        known = methods.used_by(speculation) in (*methods.TRAINED, methods.MTP)
        return known and fields.has_whole_vocabulary(speculation.draft_fields)

    @wraps("AscendEagleProposer._maybe_share_lm_head")
    def where_it_has_none(self, share: Original, proposer: Any, target: Any) -> None:
        from vllm_accel.plan.apply import plan_of
        from vllm_accel.runtime.capture.decoder import language_model_of

        draft = proposer.model  # The vendor's method may wrap it for its graphs.
        own = draft.lm_head if getattr(draft, "has_own_lm_head", False) else None
        share(proposer, target)
        speculation = Speculation.from_config(proposer.speculative_config)
        plan = plan_of(proposer.vllm_config)
        if not (plan and speculation and self.required_by(speculation)):
            return
        lent = getattr(target, "lm_head", None) or language_model_of(target).lm_head
        if methods.used_by(speculation) is not methods.MTP:
            draft.lm_head = lent if own is None or _is_copy(own, lent) else own
        elif plan.draft.lacks_head:
            for module in draft.modules():
                if hasattr(module, "shared_head"):
                    module.shared_head.head = lent


def _is_copy(own: Any, lent: Any) -> bool:
    """Tell whether the draft's head can go, which frees its memory."""
    return all(hasattr(head, "weight") for head in (own, lent)) and bool(
        own.weight.cpu().equal(lent.weight.cpu())
    )
