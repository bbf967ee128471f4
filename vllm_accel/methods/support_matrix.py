"""Which architectures can be targets. `python -m tests.support_matrix` writes the file."""

import functools
import json
from dataclasses import dataclass, field
from enum import Enum
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_accel.releases import line_of

FILE = Path(__file__).with_name("support_matrix.json")
FORMAT = 2


class Status(str, Enum):
    VERIFIED = "verified"
    """Its states and greedy tokens equal transformers'."""
    RUNS = "runs"
    """It has no reference, but its last state gives its own output."""
    UPSTREAM = "upstream"
    """It cannot run on the host. vLLM's own capture is left as it is."""
    UNTRIED = "untried"
    """It cannot run on the host, and only the built model can tell."""
    REFUSED = "refused"


@dataclass(frozen=True)
class Record:
    """One architecture in one release."""

    status: Status
    kind: str
    """One of attention, hybrid, recurrent and multimodal."""
    reason: str = ""
    """Why it is not verified, or what the verdict leaves out."""
    hooked: bool = False
    """Whether our hooks capture its states, in place of code of its own."""
    stock: str = ""
    """How Eagle3 fails on it without the plugin, if it does."""
    pipeline: bool | None = None
    """Whether its states can cross pipeline stages, if that is known."""
    layers: dict[str, str] = field(default_factory=dict)
    """The convention of each kind of layer in it, by `conventions.identity`."""


@dataclass(frozen=True)
class Release:
    vllm: str
    transformers: str
    pipelines: bool
    """Whether its runner carries aux states between pipeline stages."""
    architectures: dict[str, Record]


@functools.cache
def releases() -> dict[str, Release]:
    """By line."""
    stored = json.loads(FILE.read_text())
    assert stored["format"] == FORMAT
    return {line: _release(**release) for line, release in stored["lines"].items()}


def installed() -> Release | None:
    """Of the vLLM that is installed, if that very release has been tested."""
    found = version("vllm")
    release = releases().get(line_of(found) or "")
    return release if release and release.vllm == found.partition("+")[0] else None


def _release(architectures: dict[str, Any], **facts: Any) -> Release:
    records = {
        name: Record(**fields | {"status": Status(fields["status"])})
        for name, fields in architectures.items()
    }
    return Release(architectures=records, **facts)
