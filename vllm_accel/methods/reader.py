"""Reads a draft's config, its tensors' headers, its vocabulary maps, and a few values."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, Uninspectable, formats, json_files, tensors
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.methods.block import config as block
from vllm_accel.methods.draft import Draft, VocabularyMap
from vllm_accel.methods.eagle import dialects, layout, values

SAMPLE = 1 << 14
# A cosine. Rounding or fine-tuning leaves a table far above it, and a fresh one is near 0.
ALIKE = 0.9
EMBEDDINGS = ("embed_tokens.weight", "tok_embeddings.weight", "word_embeddings.weight")
MODELSLIM = "quant_model_description.json"
MAX_VOCABULARY = 1 << 21
# vLLM's loaders that read the checkpoint's own files, under the names that they have there.
PLAIN_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt")


def read(
    name: str,
    access: Access | None = None,
    load_format: str = "auto",
    target: Callable[[], Source] | None = None,
) -> Draft:
    """Raises CheckpointError if the config is at fault. Faulty weights are in `uninspected`.

    `target` is opened only if the draft has embeddings to compare.
    """
    source = locate(name, access or Access())
    saved = json_files.read_config(source)
    dialect = dialects.identify(saved)
    if dialect is None and (family := block.family(saved)):
        draft = Draft(name, block.dialect(saved), saved, block.flatten(saved))
        return _block_draft(replace(draft, method=methods.named(family)), source, load_format)
    if dialect is None:
        why = Uninspectable(f"{name} is in no dialect of Eagle3 that vllm-accel knows.")
        draft = Draft(name, None, saved, saved, uninspected=why)
        if load_format in PLAIN_LOAD_FORMATS:
            with suppress(CheckpointError):
                headers = tensors.read_headers(source).items()
                shapes = {layout.canonical(key): each.shape for key, each in headers}
                return replace(draft, method=layout.method(shapes))
        return draft
    clean = values.cleaned(source.where(json_files.CONFIG), saved)
    draft = Draft(name, dialect, saved, dialects.flatten(dialect, clean))
    if load_format not in PLAIN_LOAD_FORMATS:
        why = Uninspectable(f"The load format of {name} is {load_format}.")
        return replace(draft, uninspected=why)
    try:
        draft = _with_tensors(draft, source)
    except CheckpointError as error:
        return replace(draft, uninspected=error)
    if target and draft.tensors and (own := draft.tensors.get(EMBEDDINGS[0])):
        with suppress(CheckpointError):  # The target's faults are not the draft's.
            return replace(draft, foreign_embeddings=_foreign(source, own, target()))
    return draft


def _block_draft(draft: Draft, source: Source, load_format: str) -> Draft:
    if load_format not in PLAIN_LOAD_FORMATS:
        return replace(draft, uninspected=Uninspectable(f"Its load format is {load_format}."))
    try:
        files, _ = tensors.weight_files(source)
        found = {layout.canonical(name): each for name, each in tensors.in_files(source, files)}
        draft = replace(draft, weight_bytes=sum(each.size for each in found.values()))
        if draft.dialect is None or draft.saved.get("quantization_config") or _quantised(found):
            return draft
        mapped = _vocabulary_map(source, found.get("d2t"), found.get("t2d"))
    except CheckpointError as error:
        return replace(draft, uninspected=error)
    return replace(draft, tensors=found, vocabulary_map=mapped)


def _with_tensors(draft: Draft, source: Source) -> Draft:
    files, gone = tensors.weight_files(source)
    if gone and tensors.vllm_needs_every_listed_file():
        raise tensors.lacking(source, gone)
    held = [(layout.canonical(name), each) for name, each in tensors.in_files(source, files)]
    found = dict(held)
    shapes = {name: each.shape for name, each in found.items()}
    size = sum(each.size for each in found.values())
    draft = replace(draft, weight_bytes=size, method=layout.method(shapes), gone=tuple(gone))
    if draft.saved.get("quantization_config") or _quantised(found):
        return replace(draft, uninspected=Uninspectable(f"{draft.name} is quantised."))
    if not layout.is_known(shapes):
        why = Uninspectable(f"{draft.name} has tensors in no layout that vllm-accel knows.")
        return replace(draft, uninspected=tensors.lacking(source, gone) if gone else why)
    if draft.method and draft.method is not methods.EAGLE3:  # Then they say nothing of its config.
        return draft
    changes = layout.implied_fields(draft.config, shapes)
    twice = ((name, each) for name, each in held if each is not found[name])
    return replace(
        draft,
        config={**draft.config, **changes},
        tensors=found,
        vocabulary_map=_vocabulary_map(source, found.get("d2t"), found.get("t2d")),
        corrections=tuple(f"{key} is {value}" for key, value in changes.items()),
        at_odds=tuple(name for name, each in twice if _differ(source, each, found[name])),
    )


def _quantised(found: Mapping[str, TensorInfo]) -> bool:
    return any(
        name.endswith(("qweight", "_packed", "_scale", "_scale_inv"))
        or (name.endswith(".weight") and each.dtype not in formats.FLOATS)
        for name, each in found.items()
    )


def _vocabulary_map(
    source: Source, d2t: TensorInfo | None, t2d: TensorInfo | None
) -> VocabularyMap | None:
    if d2t is None or d2t.count > MAX_VOCABULARY:
        return None
    offsets = formats.read_values(source, d2t)
    if not offsets:
        return None
    # vLLM casts a map that was saved as floats.
    ids = [row + int(each) if math.isfinite(each) else -1 for row, each in enumerate(offsets)]
    ids.sort()
    marks = formats.read_values(source, t2d, most=MAX_VOCABULARY) if t2d else ()
    return VocabularyMap(
        ids[0],
        ids[-1],
        identity=not any(offsets),
        distinct=all(one != other for one, other in pairwise(ids)),
        as_in_t2d=not marks or ids == [token for token, mark in enumerate(marks) if mark],
    )


def _differ(source: Source, one: TensorInfo, other: TensorInfo) -> bool:
    first, second = (formats.read_values(source, each, most=SAMPLE) for each in (one, other))
    return one.shape != other.shape or first != second


def _foreign(source: Source, own: TensorInfo, target: Source) -> bool:
    if MODELSLIM in target.files:  # It may have rotated the target's.
        return False
    theirs = tensors.find(target, EMBEDDINGS)
    if theirs is None or theirs.shape[1:] != own.shape[1:] or theirs.dtype not in formats.FLOATS:
        return False
    start = min(own.count, theirs.count) // 4  # past the special tokens
    one = formats.read_values(source, own, start, SAMPLE)
    other = formats.read_values(target, theirs, start, SAMPLE)
    return bool(one) and any(other) and not _cosine(one, other) > ALIKE


def _cosine(one: Sequence[float], other: Sequence[float]) -> float:
    count = min(len(one), len(other))
    lengths = math.hypot(*one[:count]) * math.hypot(*other[:count])
    return sum(a * b for a, b in zip(one, other, strict=False)) / lengths if lengths else 0.0
