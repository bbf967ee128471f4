"""What the rest of the plugin may ask of a speculative method."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_accel.checkpoint import CheckpointError
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields, Model, Setup, Speculation
from vllm_accel.findings import Finding
from vllm_accel.methods import aux_layers
from vllm_accel.methods.aux_layers import AuxLayers, Claims
from vllm_accel.methods.eagle import fields

if TYPE_CHECKING:
    from vllm_accel.methods.draft import Draft

Opener = Callable[[], Source] | None
"""Opens the target's checkpoint, where it has weights."""


@dataclass(frozen=True)
class DraftPlan:
    """What is known and decided of an engine's draft."""

    dialect: str | None = None
    weight_bytes: int | None = None
    max_length: int | None = None
    """As its config states it."""
    lacks_head: bool = False
    """Whether an MTP head must borrow the target's `lm_head`. Other drafts tell as they load."""
    unused_tensors: tuple[str, ...] = ()
    """Those that vLLM's class for it has no place for, as far as we know."""
    layout: str | None = None
    """Of a block draft."""
    layout_guessed: bool = False
    translation: tuple[Fields, Fields] | None = None
    """Its config.json as it is saved, and as vLLM should find it."""
    block_config: Fields | None = None
    """A block draft's settings, of which vLLM's parser drops some."""
    named_as_mla: bool = False
    """Whether its model type is changed to one that vLLM knows to use MLA."""
    cache_dtype: str | None = None
    """Where the draft cannot share the target's."""
    unsharded: bool = False
    """Whether each tensor-parallel rank holds all of the draft."""


@dataclass(frozen=True)
class Pairing:
    """A draft's checkpoint, and what it has to fit."""

    draft: "Draft | CheckpointError"
    target: Model | None
    """None if the target cannot be read."""
    classes: Collection[str] = ()
    """The architectures that this vLLM has."""
    parallel_drafting: bool = False
    layers_chosen: bool = False
    """Whether the user has named the aux layers."""


@dataclass(frozen=True)
class Method:
    """A method of which we know only the name. Each subclass overrides what is true of its own."""

    name: str
    title: str = ""
    checkpoint: str = ""
    """What its `model` is, where the checkpoint can tell."""
    proposes: bool = False
    """Whether we know that it proposes tokens. Only then is it watched and tuned."""

    has_draft = False
    """Whether it runs attention layers of its own."""
    varies_length = False
    """Whether a step can verify fewer of its tokens than `num_speculative_tokens`."""
    usual_length = 3
    # A draft that fits gets 40% to 85% of its first tokens right, and a miswired one next to none.
    collapsed_below = 0.10

    def verify_length(self, tokens: int) -> int:
        """Count the query tokens of one request in one step of the target."""
        return tokens + 1

    def read(self, draft: "Draft", source: Source, target: Opener) -> "Draft | None":
        """Complete a draft of which only the config is read. Return None if it is another's."""
        return None

    def plan_draft(self, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
        """Check a draft against its target, and decide how vLLM is to read it."""
        return DraftPlan(), []

    def findings(self, setup: Setup) -> Iterable[Finding]:
        """Name what stands against this method in this engine, on any card."""
        return ()

    def uses_aux_states(self, speculation: Speculation) -> bool:
        """Tell whether we see to it that the target hands over aux hidden states."""
        return False

    def claims(self, config: Fields) -> Claims:
        """Return the layers that a draft's config names, by this method's meaning of an id."""
        return Claims()

    def aux_layers(
        self, speculation: Speculation, draft: DraftPlan, chosen: Sequence[int] | None, shrunk: bool
    ) -> AuxLayers | None:
        """Choose the target's layers that feed the draft. Raises AuxLayerError."""
        return None

    def why_no_window(self) -> str | None:
        """Say why no draft of this method can be given a sliding window."""
        return "it is for an Eagle draft or an MTP head, and this engine has neither"

    def drafts_in_one_pass(self, speculation: Speculation) -> bool:
        return speculation.parallel_drafting

    def is_causal(self, setup: Setup) -> bool:
        """Tell whether all of the draft's attention layers are causal."""
        return True

    def inherits_backend(self, speculation: Speculation) -> bool:
        """Tell whether a model runner may hand --attention-backend on to the draft."""
        return True

    def model_tag(self) -> str:
        """Return what vLLM calls the draft while it builds it."""
        return "eagle_head"


@dataclass(frozen=True)
class Drafting(Method):
    """A method with a draft of its own."""

    proposes: bool = True
    has_draft = True
    varies_length = True


class TakesAuxStates(Method):
    """A method that reads hidden states from inside the target, unless its config declines them."""

    def uses_aux_states(self, speculation: Speculation) -> bool:
        return speculation.has_draft_config and fields.uses_aux_states(speculation.draft_fields)

    def claims(self, config: Fields) -> Claims:
        return fields.claims(config)

    def state_count(self, config: Fields) -> int:
        return fields.state_count(config)

    def aux_layers(
        self, speculation: Speculation, draft: DraftPlan, chosen: Sequence[int] | None, shrunk: bool
    ) -> AuxLayers | None:
        if not self.uses_aux_states(speculation):
            return AuxLayers((), reason="the draft takes the target's final hidden state")
        config, depth = speculation.draft_fields, speculation.target.depth
        chosen = chosen if self.has_draft else None
        count = self.state_count(config)
        return aux_layers.choose(self.claims(config), depth, count, chosen, shrunk)
