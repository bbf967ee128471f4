"""The files of one checkpoint."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vllm_accel.checkpoint.errors import Unreachable


def size_of(stream: BinaryIO) -> int:
    """Measure a stream, and leave it at its start."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    return size


@dataclass(frozen=True)
class Source(ABC):
    name: str
    files: frozenset[str]
    cache: bool
    """Whether it holds only what has so far been downloaded from a hub."""

    def where(self, file: str) -> str:
        return f"{self.name.rstrip('/')}/{file}"

    @abstractmethod
    def open(self, file: str) -> AbstractContextManager[BinaryIO]:
        """Open a stream that can seek, and fetches only what is read. Raises Unreachable."""


@dataclass(frozen=True)
class Folder(Source):
    path: Path

    @classmethod
    def at(cls, name: str, path: Path, cache: bool = False) -> "Folder":
        try:
            with os.scandir(path) as entries:
                files = frozenset(entry.name for entry in entries if entry.is_file())
        except OSError as error:
            raise Unreachable(f"{name} cannot be listed: {error.strerror}.") from None
        return cls(name, files, cache, path)

    @contextmanager
    def open(self, file: str) -> Iterator[BinaryIO]:
        try:
            with (self.path / file).open("rb") as stream:
                yield stream
        except OSError as error:
            raise Unreachable(f"{self.where(file)} cannot be read: {error.strerror}.") from None
