"""The methods whose draft proposes a whole block of tokens in one pass."""

from collections.abc import Iterator, Sequence

from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields, Setup, Speculation
from vllm_accel.compat.version import Span
from vllm_accel.findings import Finding, warning
from vllm_accel.methods.aux_layers import AuxLayers, Claims, Origin
from vllm_accel.methods.base import Drafting, DraftPlan, Opener, Pairing, TakesAuxStates
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft

# These releases know no anchor-first layout and no window, and one switch makes a draft causal.
ONLY_PLAIN_BLOCKS = Span(fixed="0.24")


class BlockHead(Drafting):
    """A causal block draft in the target's checkpoint. vLLM's model class reads and feeds it."""

    usual_length = 7

    def why_no_window(self) -> str:
        return "a block draft's windows are a part of its training"

    def drafts_in_one_pass(self, speculation: Speculation) -> bool:
        return True


class BlockDraft(BlockHead, TakesAuxStates):
    """DFlash or DSpark."""

    def read(self, draft: Draft, source: Source, target: Opener) -> Draft | None:
        from vllm_accel.methods.block import fit

        return fit.read(self, draft, source) if block.family(draft.saved) == self.name else None

    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        from vllm_accel.methods.block import fit

        return fit.plan_draft(self, pairing)

    def findings(self, setup: Setup) -> Iterator[Finding]:
        assert setup.speculation is not None
        config, tokens = setup.speculation.draft_fields, setup.speculation.tokens
        trained = block.trained_length(config, self.name)
        if trained and tokens > trained:  # Vendors publish such settings, and they serve.
            yield warning(
                "draft-block-exceeded",
                f"num_speculative_tokens is {tokens}, but the draft was trained on blocks of "
                f"{trained} draft tokens. The later ones are seldom accepted, and the earlier may "
                f"suffer. Compare it with {trained}.",
            )
        newer = {
            "anchor-first layout": block.setting(config, block.LAYOUT),
            "sliding window": "sliding_attention" in (config.get("layer_types") or ()),
        }
        for ignored in filter(newer.get, newer) if setup.release in ONLY_PLAIN_BLOCKS else ():
            yield warning(
                "draft-switch-ignored",
                f"This vLLM ignores the draft's {ignored}, so fewer of its tokens are accepted. "
                "Use vLLM 0.35 or later.",
            )

    def uses_aux_states(self, speculation: Speculation) -> bool:
        """A draft in the target's checkpoint came with the target's capture, and is left to it."""
        apart = speculation.has_draft_config and not speculation.draft_in_target
        return apart and block.uses_aux_states(speculation.draft_fields)

    def claims(self, config: Fields) -> Claims:
        return Claims(block.layer_ids(config))

    def state_count(self, config: Fields) -> int:
        return block.state_count(config)

    def aux_layers(
        self, speculation: Speculation, draft: DraftPlan, chosen: Sequence[int] | None, shrunk: bool
    ) -> AuxLayers | None:
        config, depth = speculation.draft_fields, speculation.target.depth
        if speculation.draft_in_target:
            return None
        if chosen or block.layer_ids(config) or not self.uses_aux_states(speculation):
            return super().aux_layers(speculation, draft, chosen, shrunk)
        if not (draft.dialect and depth):
            return None
        ids = block.default_ids(self.state_count(config), depth)
        reason = "z-lab's default, since the draft's config names no layers"
        return AuxLayers(ids, None, Origin.SPREAD, reason, guessed=True)

    def is_causal(self, setup: Setup) -> bool:
        """Windowed layers are causal and the others are not, unless the draft's config says."""
        assert setup.speculation is not None
        config = setup.speculation.draft_fields
        nested = (config.get(block.NESTED) or {}).get("causal")
        if setup.release in ONLY_PLAIN_BLOCKS:
            return bool(nested)
        all_windowed = set(config.get("layer_types") or ()) == {"sliding_attention"}
        answers = (config.get("is_causal"), nested, all_windowed)
        return bool(next(answer for answer in answers if answer is not None))

    def inherits_backend(self, speculation: Speculation) -> bool:
        return speculation.draft_in_target

    def model_tag(self) -> str:
        return f"{self.name}_head"
