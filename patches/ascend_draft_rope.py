from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel import guard, methods
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import (
    Consequence,
    Fix,
    Misfit,
    Original,
    Span,
    Speculation,
    probes,
    wraps,
)

SLOTS = "slot_mapping_group"


class AscendDraftRope(Fix):
    """Gives each step of an MLA draft its own RoPE angles. vllm-ascend prepares all steps in one
    buffer, so each turns by the last step's positions, and the first request's keys stay wrong."""

    module = "vllm_ascend.spec_decode.eagle_proposer"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.23.0.post1/"
        "vllm_ascend/attention/mla_v1.py#L656"
    )
    releases = Span("0.23", "0.24")
    without = Consequence.LESS_SPEED
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        if fields.MLA[0] not in probes.names_used(module.AscendEagleProposer._propose):
            return False  # It cannot draft with MLA.
        from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder

        return "build_for_drafting" not in vars(AscendMLAMetadataBuilder)

    def probe(self, module: ModuleType) -> None:
        proposer = module.AscendEagleProposer
        if not all(SLOTS in probes.names_used(f) for f in (proposer._propose, proposer.dummy_run)):
            raise Misfit(f"the draft's steps no longer keep their slots in {SLOTS}")

    def required_by(self, speculation: Speculation) -> bool:
        return methods.uses_aux_states(speculation) and fields.is_mla(speculation.draft_fields)

    @wraps("AscendEagleProposer.initialize_attn_backend")
    def separate_steps(self, set_up: Original, proposer: Any, *args: Any, **kwargs: Any) -> None:
        set_up(proposer, *args, **kwargs)
        speculation = Speculation.from_config(proposer.speculative_config)
        if not (speculation and self.required_by(speculation)):
            return
        import torch

        width = proposer.draft_model_config.hf_text_config.qk_rope_head_dim
        # Graphs replay fixed addresses. A step is known by its slots, which have a buffer each
        # for the same reason.
        angles = {
            slots.data_ptr(): torch.zeros(
                (2, len(slots), 1, 1, width), dtype=proposer.dtype, device=slots.device
            )
            for slots in getattr(proposer, SLOTS)
        }
        separate = partial(_build, angles)
        for group in proposer.draft_attn_groups:
            builder = group.get_metadata_builder()
            builder.build_decode_metadata = guard.wrap(
                self.name, separate, builder.build_decode_metadata
            )


def _build(angles: dict[int, Any], build: Original, prefix: int, common: Any) -> Any:
    decode = build(prefix, common)
    if (own := angles.get(common.slot_mapping.data_ptr())) is not None:
        cos, sin = own[:, : len(decode.cos)]
        decode.cos, decode.sin = cos.copy_(decode.cos), sin.copy_(decode.sin)
    return decode
