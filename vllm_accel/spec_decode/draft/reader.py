"""Reads a draft's config, its tensors' headers and its vocabulary map, and nothing else."""

from collections.abc import Mapping
from dataclasses import replace

from vllm_accel.checkpoint import CheckpointError, Uninspectable, formats, json_files, tensors
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.checkpoint.sources import Source
from vllm_accel.spec_decode.draft import dialects, layout, values
from vllm_accel.spec_decode.draft.description import Draft, VocabularyMap

MAX_VOCABULARY = 1 << 21
# vLLM's loaders that read the checkpoint's own files, under the names that they have there.
PLAIN_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt")


def read(name: str, access: Access | None = None, load_format: str = "auto") -> Draft:
    """Raises CheckpointError if the config is at fault. Faulty weights are in `uninspected`."""
    source = locate(name, access or Access())
    saved = json_files.read_config(source)
    dialect = dialects.identify(saved)
    if dialect is None:
        why = Uninspectable(f"{name} is in no dialect of Eagle3 that vllm-accel knows.")
        return Draft(name, None, saved, saved, uninspected=why)
    clean = values.cleaned(source.where(json_files.CONFIG), saved)
    draft = Draft(name, dialect, saved, dialects.flatten(dialect, clean))
    if load_format not in PLAIN_LOAD_FORMATS:
        why = Uninspectable(f"The load format of {name} is {load_format}.")
        return replace(draft, uninspected=why)
    try:
        return _with_tensors(draft, source)
    except CheckpointError as error:
        return replace(draft, uninspected=error)


def _with_tensors(draft: Draft, source: Source) -> Draft:
    found = {layout.canonical(name): each for name, each in tensors.read_headers(source).items()}
    shapes = {name: each.shape for name, each in found.items()}
    draft = replace(draft, weight_bytes=sum(each.size for each in found.values()))
    if draft.saved.get("quantization_config") or _quantised(found):
        return replace(draft, uninspected=Uninspectable(f"{draft.name} is quantised."))
    if not layout.is_known(shapes):
        why = Uninspectable(f"{draft.name} has tensors in no layout that vllm-accel knows.")
        return replace(draft, uninspected=why)
    changes = layout.implied_fields(draft.config, shapes)
    return replace(
        draft,
        config={**draft.config, **changes},
        tensors=found,
        vocabulary_map=_vocabulary_map(source, found.get("d2t")),
        corrections=tuple(f"{key} is {value}" for key, value in changes.items()),
    )


def _quantised(found: Mapping[str, TensorInfo]) -> bool:
    return any(
        name.endswith(("qweight", "_packed", "_scale", "_scale_inv"))
        or (name.endswith(".weight") and each.dtype not in formats.FLOATS)
        for name, each in found.items()
    )


def _vocabulary_map(source: Source, tensor: TensorInfo | None) -> VocabularyMap | None:
    if tensor is None or tensor.count > MAX_VOCABULARY:
        return None
    offsets = formats.read_integers(source, tensor)
    if not offsets:
        return None
    ids = [index + offset for index, offset in enumerate(offsets)]
    return VocabularyMap(min(ids), max(ids), identity=not any(offsets))
