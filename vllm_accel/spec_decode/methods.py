"""One record for each speculative method. Other code asks the record, and never the name."""

from dataclasses import dataclass

from vllm_accel.compat.configs import DraftArguments, Speculation
from vllm_accel.spec_decode.draft import fields


@dataclass(frozen=True)
class Method:
    name: str
    has_draft: bool = False
    """Whether it has a checkpoint that we read, choose a backend for, watch and tune."""
    takes_aux_states: bool = False
    """Unless its draft's config declines them."""
    checkpoint: str = ""
    """What its `model` is, where the tensors can tell."""

    def verify_length(self, tokens: int) -> int:
        """The query tokens of one request in one step of the target."""
        return tokens + 1


EAGLE3 = Method("eagle3", has_draft=True, takes_aux_states=True, checkpoint="an Eagle3 draft")
EAGLE = Method("eagle", checkpoint="an EAGLE-1 or EAGLE-2 draft")
DRAFT_MODEL = Method("draft_model", checkpoint="a whole language model")
EAGLES = (EAGLE, EAGLE3)
"""Their drafts have alike configs, and are taken for each other."""
_RECORDS = (*EAGLES, DRAFT_MODEL, Method("extract_hidden_states", takes_aux_states=True))


def named(name: str | None) -> Method:
    """A method that has no record is left to vLLM."""
    return next((each for each in _RECORDS if each.name == name), Method(name or "none"))


def of(speculation: Speculation | None) -> Method:
    return named(speculation.method if speculation else None)


def asked_for(draft: DraftArguments) -> Method:
    """Where no method is given, vLLM guesses from the draft's name."""
    name = draft.name.lower()
    guessed = EAGLE3.name if EAGLE3.name in name and "eagle-" not in name else None
    return named(draft.method or guessed)


def uses_aux_states(speculation: Speculation) -> bool:
    """Whether the target must hand over aux states."""
    wanted = speculation.draft is not None and fields.uses_aux_states(speculation.draft_fields)
    return of(speculation).takes_aux_states and wanted
