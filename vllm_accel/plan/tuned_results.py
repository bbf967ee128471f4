"""What `vllm-accel tune` measured, and the file that keeps it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
from pydantic import Field, TypeAdapter

FORMAT = 1
MAX_BYTES = 1 << 20
# Raise it when our Triton kernels change so that they may be slower on some card.
KERNELS = 1
_Length = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Record = TypeVar("_Record")


class UnusableResult(ValueError):
    """A stored result, or a file of tiles, is stale or damaged."""


@dataclass(frozen=True)
class Key:
    """The device, models and flags that a measurement holds for, and the libraries' versions."""

    setup: dict[str, object]
    versions: dict[str, str]

    @property
    def file_name(self) -> str:
        """Name the file by the setup alone, so that an upgrade finds it and can call it stale."""
        digest = hashlib.sha256(json.dumps(self.setup, sort_keys=True).encode()).hexdigest()
        return f"{digest[:16]}.json"

    def fields(self) -> dict[str, object]:
        """Flatten the setup for people, with names such as `target dtype`."""
        flat: dict[str, object] = {"method": "eagle3"}
        for name, value in self.setup.items():
            parts = value if isinstance(value, dict) else {"": value}
            flat |= {f"{name} {part}".strip(): inner for part, inner in parts.items()}
        return flat


@dataclass(frozen=True)
class Winner:
    """The fastest backends for one draft length. None leaves a backend to the rules."""

    draft_length: int
    backend: str | None
    draft_backend: str | None
    break_even: Annotated[tuple[tuple[int, _Length], ...], Field(min_length=1)]
    """By one rank's concurrency, the acceptance length at which speculation starts to pay."""

    def backend_of(self, role: str) -> str | None:
        return self.backend if role == "target" else self.draft_backend

    def break_even_at(self, concurrency: float) -> float:
        """Interpolate between the concurrencies that were measured."""
        return float(np.interp(concurrency, *np.array(sorted(self.break_even), dtype=float).T))


@dataclass(frozen=True)
class Measured:
    """One stored result. `about` names the models for people: others of these shapes use it too."""

    key: Key
    winners: Annotated[tuple[Winner, ...], Field(min_length=1)]
    about: str = ""
    kernels: int = KERNELS
    every_answer_right: bool = True
    """False if it is from a `tune` that let a backend win with a tenth of its answers wrong."""
    conclusion: str = ""

    @property
    def backends(self) -> set[str]:
        return {name for w in self.winners for name in (w.backend, w.draft_backend) if name}

    @property
    def caveat(self) -> str:
        """Say which part of this result is not used, if any."""
        if self.every_answer_right or not self.backends:
            return ""
        return (
            "The stored result is from an earlier vllm-accel tune, which tolerated some wrong "
            "answers. Its break-evens are used, but its choice of backends is not. "
            "Run vllm-accel tune again."
        )

    def nearest(self, draft_length: float) -> Winner:
        winner = min(self.winners, key=lambda winner: abs(winner.draft_length - draft_length))
        return replace(winner, backend=None, draft_backend=None) if self.caveat else winner

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"


def load(folder: Path, key: Key) -> Measured | None:
    """Return the result for this setup, if one is stored. Raises UnusableResult."""
    path = folder / key.file_name
    if not (result := read(path)):
        return None
    if result.key.setup != key.setup:
        raise UnusableResult(f"{path} is damaged")
    then, now = dict(result.key.versions), dict(key.versions)
    then.pop("vllm-accel", None)  # KERNELS says when an upgrade of ours matters.
    if any(name.startswith("ACCEL_") for name in result.backends):
        kernels = "the revision of vllm-accel's kernels"
        then[kernels], now[kernels] = str(result.kernels), str(KERNELS)
    changes = [
        f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
    if changes:
        raise UnusableResult(f"{path} is stale ({'; '.join(changes)})")
    return result


def read(path: Path) -> Measured | None:
    return read_record(path, Measured, kernels=1, every_answer_right=False)


def read_record(path: Path, record: type[_Record], **defaults: object) -> _Record | None:
    """Parse a file of `tune`'s, if it exists. `defaults` fill the fields that older files lack."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(MAX_BYTES))
        if stored["format"] == FORMAT:
            return TypeAdapter(record).validate_python(defaults | stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnusableResult(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise UnusableResult(f"{path} is damaged") from None
    raise UnusableResult(f"{path} has a format that this vllm-accel does not read")
