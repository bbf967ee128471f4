"""Opens a draft, and hands it to the method that recognises its config."""

from contextlib import suppress
from dataclasses import replace

from vllm_accel import methods
from vllm_accel.checkpoint import CheckpointError, Uninspectable, json_files, tensors
from vllm_accel.checkpoint.hubs import Access, locate
from vllm_accel.methods.base import Opener
from vllm_accel.methods.draft import Draft
from vllm_accel.methods.eagle import layout

# vLLM's loaders that read the checkpoint's own files, under the names that they have there.
PLAIN_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt")


def read(
    name: str,
    access: Access | None = None,
    load_format: str = "auto",
    target: Opener = None,
) -> Draft:
    """Read a draft's config and tensor headers. Faulty weights are reported in `uninspected`.

    Raises CheckpointError if the config is at fault. `target` is opened only if the draft has
    embeddings to compare.
    """
    source = locate(name, access or Access())
    saved = json_files.read_config(source)
    draft = Draft(name, None, saved, saved)
    if load_format not in PLAIN_LOAD_FORMATS:
        why = Uninspectable(f"The load format of {name} is {load_format}.")
        draft = replace(draft, uninspected=why)
    for method in methods.RECORDS:
        if recognised := method.read(draft, source, target):
            return recognised
    if not draft.uninspected:
        with suppress(CheckpointError):  # The names of its tensors may still tell its method.
            headers = tensors.read_headers(source).items()
            shapes = {layout.canonical(key): tensor.shape for key, tensor in headers}
            draft = replace(draft, method=layout.method(shapes))
    unknown = Uninspectable(f"{name} is in no dialect of Eagle3 that vllm-accel knows.")
    return replace(draft, uninspected=unknown)
