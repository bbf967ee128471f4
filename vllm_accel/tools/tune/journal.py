"""Keeps the trials of an unfinished run, so that the same command resumes it."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter

from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.tune.records import Measurement

# Part of the folder's name, so that a run never resumes from trials that were measured otherwise.
FORMAT = 3
_MEASUREMENT = TypeAdapter(Measurement)


class Journal:
    def __init__(self, parent: Path, run: object) -> None:
        """`run` is everything that a trial's measurement depends on."""
        name = _digest((FORMAT, run))
        self.folder, self.logs = parent / f"unfinished-{name}", parent / f"{name}.logs"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises BlockingIOError if another process is running the same command."""
        for folder in (self.folder, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def get(self, trial: object) -> Measurement | None:
        try:
            return _MEASUREMENT.validate_json((self.folder / _digest(trial)).read_bytes())
        except (OSError, ValueError):  # A damaged entry is measured again.
            return None

    def put(self, trial: object, measurement: Measurement) -> None:
        write_atomically(self.folder / _digest(trial), _MEASUREMENT.dump_json(measurement).decode())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
