"""One record for each speculative method. Other code asks the record, and never the name."""

from dataclasses import dataclass
from enum import Enum

from vllm_accel.compat.configs import DraftArguments, Speculation
from vllm_accel.methods.aux_layers import Claims
from vllm_accel.methods.block import config as block
from vllm_accel.methods.eagle import fields


class Source(Enum):
    """Where the draft tokens come from."""

    DRAFT = "a draft that was trained on the target's states"
    HEAD = "a head in the target's checkpoint"
    MODEL = "a smaller language model"
    TEXT = "earlier text"


@dataclass(frozen=True)
class Method:
    name: str
    title: str = ""
    source: Source | None = None
    """None for a method that proposes nothing, or that is left to vLLM."""
    takes_aux_states: bool = False
    """Unless its draft's config declines them."""
    drafts_blocks: bool = False
    """Whether one pass, which may be non-causal, gives all of a step's draft tokens."""
    checkpoint: str = ""
    """What its `model` is, where the checkpoint can tell."""
    usual_length: int = 3
    # A draft that fits gets 40% to 85% of its first tokens right, and a miswired one next to none.
    collapsed_below: float = 0.10

    @property
    def has_draft(self) -> bool:
        """Whether it runs attention layers of its own."""
        return self.source not in (None, Source.TEXT)

    @property
    def has_eagle3_draft(self) -> bool:
        return self.has_draft and self.takes_aux_states and not self.drafts_blocks

    def verify_length(self, tokens: int) -> int:
        """The query tokens of one request in one step of the target."""
        return tokens + 1


EAGLE3 = Method("eagle3", "Eagle3", Source.DRAFT, True, checkpoint="an Eagle3 draft")
EAGLE = Method("eagle", "EAGLE", Source.DRAFT, checkpoint="an EAGLE-1 or EAGLE-2 draft")
DFLASH = Method("dflash", "DFlash", Source.DRAFT, True, True, "a DFlash draft", usual_length=7)
DSPARK = Method("dspark", "DSpark", Source.DRAFT, True, True, "a DSpark draft", usual_length=7)
# A head is trained with its target, on the same text: DeepSeek-V3's report has 85% to 90%.
MTP = Method("mtp", "MTP", Source.HEAD, usual_length=1, collapsed_below=0.25)
DRAFT_MODEL = Method(
    "draft_model", "The draft model", Source.MODEL, checkpoint="a whole language model"
)
# Text that does not repeat itself gives these nothing, and that is no fault.
NGRAM, NGRAM_GPU, SUFFIX = (
    Method(name, title, Source.TEXT, collapsed_below=0)
    for name, title in (("ngram", "ngram"), ("ngram_gpu", "ngram"), ("suffix", "Suffix decoding"))
)
EAGLES = (EAGLE, EAGLE3)
"""Their drafts have alike configs, and are taken for each other."""
TRAINED = (*EAGLES, DFLASH, DSPARK)
_RECORDS = (
    *(*TRAINED, MTP, DRAFT_MODEL, NGRAM, NGRAM_GPU, SUFFIX),
    Method("extract_hidden_states", takes_aux_states=True),
)


def named(name: str | None) -> Method:
    """A method that has no record is left to vLLM."""
    name = MTP.name if name and name.endswith("_mtp") else name  # such as deepseek_mtp
    return next((each for each in _RECORDS if each.name == name), Method(name or "none"))


def used_by(speculation: Speculation | None) -> Method:
    return named(speculation.method if speculation else None)


def asked_for(draft: DraftArguments) -> Method:
    """Where no method is given, vLLM guesses from the draft's name."""
    name = draft.name.lower()
    guessed = EAGLE3.name if EAGLE3.name in name and "eagle-" not in name else None
    return named(draft.method or guessed)


def uses_aux_states(speculation: Speculation) -> bool:
    """Whether we see to it that the target hands over aux states.

    A draft in the target's own checkpoint came with the target's capture, and is left to that.
    """
    method, config = used_by(speculation), speculation.draft_fields
    if speculation.draft is None or not method.takes_aux_states:
        return False
    if method.drafts_blocks:
        return not speculation.draft_in_target and block.uses_aux_states(config)
    return fields.uses_aux_states(config)


def claims(speculation: Speculation) -> Claims:
    """The layers that the draft's config names, by that method's meaning of an id."""
    if used_by(speculation).drafts_blocks:
        return Claims(block.layer_ids(speculation.draft_fields))
    return fields.claims(speculation.draft_fields)


def state_count(speculation: Speculation) -> int:
    reader = block if used_by(speculation).drafts_blocks else fields
    return reader.state_count(speculation.draft_fields)
