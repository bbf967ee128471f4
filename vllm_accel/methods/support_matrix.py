"""Which architectures can be targets. `python -m tests.support_matrix` writes the file."""

import functools
import json
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from packaging.version import Version

from vllm_accel.compat.version import vllm_release

FILE = Path(__file__).with_name("support_matrix.json")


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
    """Whether vllm-accel's hooks capture its states, in place of code of its own."""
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
    """Return each line's release, newest first."""
    from pydantic import TypeAdapter

    return TypeAdapter(dict[str, Release]).validate_python(json.loads(FILE.read_bytes())["lines"])


def neighbours() -> list[Release]:
    """Return the installed release if it is recorded, or else those just after and before it.

    A build whose version cannot be read counts as later than all.
    """
    version = vllm_release() or Version("999")
    later = [release for release in releases().values() if Version(release.vllm) >= version]
    earlier = [release for release in releases().values() if Version(release.vllm) <= version]
    return later[-1:] + [release for release in earlier[:1] if release not in later[-1:]]


def installed() -> Release | None:
    """Return the record of exactly the installed release, if there is one."""
    return next((rel for rel in releases().values() if Version(rel.vllm) == vllm_release()), None)
