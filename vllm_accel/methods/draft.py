"""What a draft is, whoever trained it, and the checks that all methods share."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, NoWeights, Uninspectable, Unreachable, formats
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Fields
from vllm_accel.findings import Finding, note, refusal
from vllm_accel.methods import length
from vllm_accel.methods.aux_layers import Claims
from vllm_accel.methods.base import DraftPlan, Method, Pairing
from vllm_accel.methods.eagle import fields

MAX_VOCABULARY = 1 << 21


@dataclass(frozen=True)
class VocabularyMap:
    """The target's token ids that `d2t` points to."""

    lowest: int
    highest: int
    identity: bool
    distinct: bool
    """Whether no two rows of the head stand for one token."""
    as_in_t2d: bool
    """Whether `t2d` marks the same tokens, or is absent."""

    @classmethod
    def from_tensors(
        cls, source: Source, tensors: Mapping[str, TensorInfo]
    ) -> "VocabularyMap | None":
        d2t, t2d = tensors.get("d2t"), tensors.get("t2d")
        if d2t is None or d2t.count > MAX_VOCABULARY:
            return None
        if not (offsets := formats.read_values(source, d2t)):
            return None
        # vLLM casts a map that was saved as floats.
        ids = sorted(row + int(by) if math.isfinite(by) else -1 for row, by in enumerate(offsets))
        marks = formats.read_values(source, t2d, most=MAX_VOCABULARY) if t2d else ()
        return cls(
            ids[0],
            ids[-1],
            identity=not any(offsets),
            distinct=all(one != other for one, other in pairwise(ids)),
            as_in_t2d=not marks or ids == [token for token, mark in enumerate(marks) if mark],
        )


@dataclass(frozen=True)
class Draft:
    name: str
    dialect: str | None
    """None if we do not know it, and then nothing below has been cleaned or looked at."""
    saved: Fields
    """Its config.json."""
    config: Fields
    """Flat in every dialect, with clean types, and corrected by the tensors."""
    tensors: Mapping[str, TensorInfo] | None = None
    """By the names that vLLM gives them. None where they are unread or quantised."""
    uninspected: CheckpointError | None = None
    """Why there are no tensors."""
    weight_bytes: int | None = None
    vocabulary_map: VocabularyMap | None = None
    corrections: tuple[str, ...] = ()
    """Where the tensors overruled the config."""
    method: Method | None = None
    """The speculative method that its tensors were made for, where they tell."""
    gone: tuple[str, ...] = ()
    """Files that its index lists, and that vLLM will do without."""
    at_odds: tuple[str, ...] = ()
    """Tensors that it holds twice, with different values."""
    foreign_embeddings: bool = False
    """Whether it has embeddings of the target's width that are unlike the target's."""

    @property
    def architecture(self) -> str:
        return fields.architecture(self.config)

    @property
    def uses_aux_states(self) -> bool:
        return fields.uses_aux_states(self.config)

    @property
    def claims(self) -> Claims:
        return fields.claims(self.config)

    @property
    def hidden_size(self) -> int:
        return self.config.get("hidden_size") or 0

    def flag(self, name: str) -> bool:
        return bool(self.config.get(name))

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Return an empty shape if there is no such tensor."""
        info = (self.tensors or {}).get(tensor)
        return info.shape if info else ()

    def state_count(self, state_width: int) -> int:
        """Count the target's states that it takes. fc decides, where it fits that width."""
        match self.shape("fc.weight"):
            case (_, columns) if columns and columns % state_width == 0:
                return columns // state_width
        return fields.state_count(self.config)


def is_quantised(draft: Draft, tensors: Mapping[str, TensorInfo]) -> bool:
    return bool(draft.saved.get("quantization_config")) or any(
        name.endswith(("qweight", "_packed", "_scale", "_scale_inv"))
        or (name.endswith(".weight") and tensor.dtype not in formats.FLOATS)
        for name, tensor in tensors.items()
    )


def wrong_method(draft: Draft, method: Method, classes: Collection[str]) -> Finding | None:
    """Refuse a draft that was made for another method."""
    made_for = draft.method
    if made_for is None or made_for == method:
        return None
    if made_for is methods.EAGLE3 and method is methods.EAGLE and not draft.uses_aux_states:
        return None  # Both methods give it the final state.
    if made_for in methods.BLOCK and method in methods.BLOCK and draft.dialect is None:
        return None  # Only its name tells them apart.
    if draft.dialect is None and draft.architecture in classes:  # a vendor's own class
        return None
    evidence = "config" if made_for in methods.BLOCK else "tensors"
    return refusal(
        "draft-method",
        f"By its {evidence}, {draft.name} is {made_for.checkpoint}, but the method is "
        f'{method.name}. Set "method": "{made_for.name}", or name {method.checkpoint}.',
    )


def left_to_vllm(method: Method, pairing: Pairing) -> tuple[DraftPlan, list[Finding]]:
    """Plan a draft that vLLM reads as it is saved: check its method, and make it long enough."""
    draft, target = pairing.draft, pairing.target
    if not isinstance(draft, Draft):
        return DraftPlan(), []
    longer = target and length.long_enough(draft.saved, target.max_length)
    certain = draft.dialect and draft.method in methods.WITH_AUX_STATES
    wrong = wrong_method(draft, method, ()) if certain else None
    plan = DraftPlan(translation=(draft.saved, longer) if longer else None)
    return plan, [wrong] if wrong else []


def unread(id: str, error: CheckpointError) -> Finding:
    """Report a checkpoint that we could not look into. vLLM's loaders reach further than we do."""
    if not isinstance(error, Uninspectable):
        return refusal(id, str(error))
    if isinstance(error, Unreachable | NoWeights):
        return refusal(id, str(error), unconfirmed=True)
    return note(id, f"{error} The tensors are not checked.")
