from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel import guard, methods
from vllm_accel.patching import Consequence, Edits, Fix, Misfit, Original, Span, Speculation, probes

SLOTS = "slot_mapping_group"


class AscendDraftRope(Fix):
    """Gives each step of an MLA draft or MTP head its own RoPE angles. vllm-ascend prepares all
    steps in one buffer, so each turns by the last step's positions, and keys stay wrong."""

    module = "vllm_ascend.spec_decode.eagle_proposer"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.23.0.post1/"
        "vllm_ascend/attention/mla_v1.py#L656"
    )
    releases = Span(fixed="0.24")
    without = Consequence.LESS_SPEED
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        from vllm_ascend.attention.mla_v1 import AscendMLAMetadataBuilder

        return "build_for_drafting" not in vars(AscendMLAMetadataBuilder)

    def apply(self, module: ModuleType, edits: Edits) -> None:
        # The proposers of all methods share this class, which each release names otherwise.
        base = next(cls for cls in module.AscendEagleProposer.__mro__ if "_propose" in vars(cls))
        if not all(SLOTS in probes.names_used(f) for f in (base._propose, base.dummy_run)):
            raise Misfit(f"the draft's steps no longer keep their slots in {SLOTS}")
        edits.wrap(base, "initialize_attn_backend", self._separate_steps)

    def required_by(self, speculation: Speculation) -> bool:
        compressed = "compress_ratios" in speculation.draft_fields  # That backend does it itself.
        return speculation.tokens > 1 and methods.drafts_with_mla(speculation) and not compressed

    def _separate_steps(self, set_up: Original, proposer: Any, *args: Any, **kwargs: Any) -> None:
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
            for name in ("build", "build_for_drafting"):
                setattr(builder, name, guard.wrap(self.name, separate, getattr(builder, name)))


def _build(angles: dict[int, Any], build: Original, *args: Any, **kwargs: Any) -> Any:
    batch = next(arg for arg in (*args, *kwargs.values()) if hasattr(arg, "slot_mapping"))
    own, metadata = angles.get(batch.slot_mapping.data_ptr()), build(*args, **kwargs)
    step = getattr(metadata, "decode", metadata)  # Sparse MLA has no part for decoding.
    if own is not None and step is not None and hasattr(step, "cos"):
        cos, sin = own[:, : len(step.cos)]
        step.cos, step.sin = cos.copy_(step.cos), sin.copy_(step.sin)
    return metadata
