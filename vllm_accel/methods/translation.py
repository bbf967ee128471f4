"""Lets transformers find our reading of a draft's config.json in the file's place."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from vllm_accel.checkpoint import CheckpointError, json_files
from vllm_accel.compat.configs import Fields

Translation = tuple[Fields, Fields]
"""The config as it is saved, and as vLLM should find it."""

_current: ContextVar[Translation | None] = ContextVar("translation", default=None)


@contextmanager
def reading(translation: Translation | None) -> Iterator[None]:
    token = _current.set(translation)
    try:
        yield
    finally:
        _current.reset(token)


def in_place_of(file: Path) -> Fields | None:
    """Return None for any file but the draft's, which is told by its content."""
    if translation := _current.get():
        with suppress(CheckpointError):
            if json_files.parse_object(file.name, file.read_bytes()) == translation[0]:
                return copy.deepcopy(translation[1])
    return None
