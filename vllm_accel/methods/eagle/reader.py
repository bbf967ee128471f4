"""Reads an Eagle3 draft in any trainer's dialect, and lets its tensors correct its config."""

import math
from contextlib import suppress
from dataclasses import replace

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, Uninspectable, formats, json_files, tensors
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.sources import Source
from vllm_accel.methods.base import Opener
from vllm_accel.methods.draft import Draft, VocabularyMap, is_quantised
from vllm_accel.methods.eagle import dialects, layout, values

SAMPLE = 1 << 14
# A cosine. Rounding or fine-tuning leaves a table far above it, and a fresh one is near 0.
ALIKE = 0.9
EMBEDDINGS = ("embed_tokens.weight", "tok_embeddings.weight", "word_embeddings.weight")
MODELSLIM = "quant_model_description.json"


def read(draft: Draft, source: Source, target: Opener) -> Draft | None:
    if (dialect := dialects.identify(draft.saved)) is None:
        return None
    clean = values.cleaned(source.where(json_files.CONFIG), draft.saved)
    draft = replace(draft, dialect=dialect, config=dialects.flatten(dialect, clean))
    try:
        draft = draft if draft.uninspected else _with_tensors(draft, source)
    except CheckpointError as error:
        return replace(draft, uninspected=error)
    if target and draft.tensors and (own := draft.tensors.get(EMBEDDINGS[0])):
        with suppress(CheckpointError):  # The target's faults are not the draft's.
            return replace(draft, foreign_embeddings=_are_foreign(source, own, target()))
    return draft


def _with_tensors(draft: Draft, source: Source) -> Draft:
    files, gone = tensors.weight_files(source)
    if gone and tensors.vllm_needs_every_listed_file():
        raise tensors.lacking(source, gone)
    held = [(layout.canonical(name), tensor) for name, tensor in tensors.in_files(source, files)]
    by_name = dict(held)
    shapes = {name: tensor.shape for name, tensor in by_name.items()}
    size = sum(tensor.size for tensor in by_name.values())
    draft = replace(draft, weight_bytes=size, method=layout.method(shapes), gone=tuple(gone))
    if is_quantised(draft, by_name):
        return replace(draft, uninspected=Uninspectable(f"{draft.name} is quantised."))
    if not layout.is_known(shapes):
        why = Uninspectable(f"{draft.name} has tensors in no layout that vllm-accel knows.")
        return replace(draft, uninspected=tensors.lacking(source, gone) if gone else why)
    if draft.method not in (None, methods.EAGLE3):  # Then they say nothing of its config.
        return draft
    changes = layout.implied_fields(draft.config, shapes)
    twice = ((name, tensor) for name, tensor in held if tensor is not by_name[name])
    return replace(
        draft,
        config={**draft.config, **changes},
        tensors=by_name,
        vocabulary_map=VocabularyMap.from_tensors(source, by_name),
        corrections=tuple(f"{key} is {value}" for key, value in changes.items()),
        at_odds=tuple(name for name, tensor in twice if _differ(source, tensor, by_name[name])),
    )


def _differ(source: Source, one: TensorInfo, other: TensorInfo) -> bool:
    first, second = (formats.read_values(source, tensor, most=SAMPLE) for tensor in (one, other))
    return one.shape != other.shape or first != second


def _are_foreign(source: Source, own: TensorInfo, target: Source) -> bool:
    """Compare a sample of the draft's embeddings with the target's."""
    if MODELSLIM in target.files:  # It may have rotated the target's.
        return False
    theirs = tensors.find(target, EMBEDDINGS)
    if theirs is None or theirs.shape[1:] != own.shape[1:] or theirs.dtype not in formats.FLOATS:
        return False
    start = min(own.count, theirs.count) // 4  # past the special tokens
    count = min(SAMPLE, own.count - start, theirs.count - start)
    one = formats.read_values(source, own, start, count)
    other = formats.read_values(target, theirs, start, count)
    product = sum(a * b for a, b in zip(one, other, strict=False))
    return bool(one) and any(other) and not product > ALIKE * math.hypot(*one) * math.hypot(*other)
