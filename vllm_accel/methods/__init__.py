"""The speculative methods that we know. A new one is a subclass of `Method`, and a record here."""

from vllm_accel.compat.configs import DraftArguments, Speculation
from vllm_accel.methods.base import Method, TakesAuxStates
from vllm_accel.methods.block.method import BlockDraft, BlockHead
from vllm_accel.methods.draft_model import DraftModel
from vllm_accel.methods.eagle.fields import is_mla
from vllm_accel.methods.eagle.method import Eagle, Eagle3
from vllm_accel.methods.mtp import Mtp
from vllm_accel.methods.ngram import Ngram

__all__ = ["Method"]

RECORDS = (
    EAGLE := Eagle("eagle", "EAGLE", "an EAGLE-1 or EAGLE-2 draft"),
    EAGLE3 := Eagle3("eagle3", "Eagle3", "an Eagle3 draft"),
    DFLASH := BlockDraft("dflash", "DFlash", "a DFlash draft"),
    DSPARK := BlockDraft("dspark", "DSpark", "a DSpark draft"),
    DFLY := BlockHead("dfly", "DFly"),
    MTP := Mtp("mtp", "MTP"),
    DRAFT_MODEL := DraftModel("draft_model", "The draft model", "a whole language model"),
    NGRAM := Ngram("ngram", "ngram"),
    NGRAM_GPU := Ngram("ngram_gpu", "ngram"),
    SUFFIX := Ngram("suffix", "Suffix decoding"),
    # The target drafts for itself, from mask tokens.
    Method("single_forward", "Single-forward speculation", proposes=True),
    Method("double_forward", "Double-forward speculation", proposes=True),
    TakesAuxStates("extract_hidden_states"),
)

EAGLES = (EAGLE, EAGLE3)
BLOCK = tuple(method for method in RECORDS if isinstance(method, BlockDraft))
NGRAMS = tuple(method for method in RECORDS if isinstance(method, Ngram))
WITH_AUX_STATES = tuple(method for method in RECORDS if isinstance(method, TakesAuxStates))
TRAINED = (*EAGLES, *BLOCK)
"""The methods whose draft is a checkpoint that was trained on the target's hidden states."""


def named(name: str | None) -> Method:
    """Return the record for vLLM's name of a method. One that has none is left to vLLM."""
    name = MTP.name if name and name.endswith("_mtp") else name  # such as deepseek_mtp
    return next((method for method in RECORDS if method.name == name), Method(name or "none"))


def used_by(speculation: Speculation | None) -> Method:
    return named(speculation.method if speculation else None)


def asked_for(draft: DraftArguments) -> Method:
    """Return the method that is named, or else Eagle3 where vLLM would guess it from the path."""
    name = draft.name.lower()
    guessed = EAGLE3.name if EAGLE3.name in name and "eagle-" not in name else None
    return named(draft.method or guessed)


def drafts_with_mla(speculation: Speculation) -> bool:
    """Tell whether a draft of any method uses MLA. vLLM's config misses some: Kimi's, for one."""
    return bool(speculation.draft and speculation.draft.mla) or is_mla(speculation.draft_fields)


def uses_aux_states(speculation: Speculation) -> bool:
    return used_by(speculation).uses_aux_states(speculation)
