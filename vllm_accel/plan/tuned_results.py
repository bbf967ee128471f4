"""What `vllm-accel tune` measured, and the file that keeps it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter

FORMAT = 1
MAX_BYTES = 1 << 20
KERNELS = 1
"""Raise it when our Triton kernels change so that they may be slower on some card.

Our version number says nothing of that, and so an upgrade alone leaves every result in use.
"""
_OUR_KERNELS = "the revision of vllm-accel's kernels"
_Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class UnusableResult(ValueError):
    """A stored result is stale or damaged."""


@dataclass(frozen=True)
class Key:
    """What a measurement holds for."""

    setup: dict[str, object]
    """The device, the models' shapes, parallel sizes, cache dtype and AITER's flags."""
    versions: dict[str, str]

    @property
    def file_name(self) -> str:
        """Without the versions, so that an upgrade finds the old result and can say it is stale."""
        digest = hashlib.sha256(json.dumps(self.setup, sort_keys=True).encode()).hexdigest()
        return f"{digest[:16]}.json"


@dataclass(frozen=True)
class Winner:
    """The fastest setting for one draft length."""

    draft_length: int
    backend: str | None
    """None where the rules' own choice was not in the sweep."""
    draft_backend: str | None
    break_even: Annotated[tuple[tuple[int, _Length], ...], Field(min_length=1)]
    """By concurrency, the acceptance length at which speculation starts to pay."""

    def backend_of(self, role: str) -> str | None:
        return self.backend if role == "target" else self.draft_backend

    def break_even_at(self, concurrency: float) -> float:
        """Linear between the concurrencies that were measured, and level outside them."""
        points = sorted(dict(self.break_even).items())
        concurrency = max(concurrency, points[0][0])
        for (low, at_low), (high, at_high) in pairwise(points):
            if concurrency <= high:
                return at_low + (at_high - at_low) * (concurrency - low) / (high - low)
        return points[-1][1]


@dataclass(frozen=True)
class Measured:
    key: Key
    winners: Annotated[tuple[Winner, ...], Field(min_length=1)]
    about: str = ""
    """The models' names, for people. Any others of these shapes use it too."""
    kernels: int = KERNELS

    def nearest(self, draft_length: float) -> Winner:
        return min(self.winners, key=lambda each: abs(each.draft_length - draft_length))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"


def load(folder: Path, key: Key) -> Measured | None:
    """None if nothing is stored for this setup. Raises UnusableResult."""
    path = folder / key.file_name
    if not (found := read(path)):
        return None
    if found.key.setup != key.setup:
        raise UnusableResult(f"{path} is damaged")
    if changes := changed_since(found, key.versions):
        raise UnusableResult(f"{path} is stale ({'; '.join(changes)})")
    return found


def read(path: Path) -> Measured | None:
    """None if there is no such file. Raises UnusableResult."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_BYTES))
        if stored["format"] != FORMAT:
            raise UnusableResult(f"{path} has a format that this vllm-accel does not read")
        return TypeAdapter(Measured).validate_python({"kernels": 1} | stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnusableResult(f"{path} cannot be read ({error.strerror})") from None
    except UnusableResult:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise UnusableResult(f"{path} is damaged") from None


def changed_since(measured: Measured, versions: Mapping[str, str]) -> list[str]:
    """What it measured, and is no longer so."""
    then, now = dict(measured.key.versions), dict(versions)
    then.pop("vllm-accel", None)
    names = (each.backend_of(role) for each in measured.winners for role in ("target", "draft"))
    if any(name and name.startswith("ACCEL_") for name in names):
        then[_OUR_KERNELS], now[_OUR_KERNELS] = str(measured.kernels), str(KERNELS)
    return [
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
