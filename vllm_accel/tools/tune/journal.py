"""Keeps the trials of an unfinished run, so that the same command resumes it."""

import fcntl
import hashlib
import shutil
from pathlib import Path

from pydantic import TypeAdapter

from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.tune.records import Outcome, Setting

Trial = tuple[str, Setting]
"""The method's label, and the setting."""
FORMAT = 2
"""In the folder's name, so that a run never resumes from trials that were measured otherwise."""
_OUTCOME = TypeAdapter(Outcome)


class AlreadyRunning(Exception):
    """Another process holds this run's journal."""


class Journal:
    def __init__(self, parent: Path, run: object) -> None:
        """`run` is everything that a trial's outcome depends on."""
        name = _digest((FORMAT, run))
        self._folder, self.logs = parent / f"unfinished-{name}", parent / f"{name}.logs"
        self.for_trials = self._folder / "results"
        """The trials' folder of results: it has the stored tiles, and no earlier winner."""

    def __enter__(self) -> "Journal":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self._folder / "lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise AlreadyRunning(
                f"The same tune is already running, with its results in {self._folder.parent}. "
                "Wait for it: the two would spoil each other's timings."
            ) from None
        self.logs.mkdir(exist_ok=True)
        self.for_trials.mkdir(exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def get(self, trial: Trial) -> Outcome | None:
        """None also for a damaged entry, which is then measured again."""
        try:
            return _OUTCOME.validate_json(self._file(trial).read_bytes())
        except (OSError, ValueError):
            return None

    def put(self, trial: Trial, outcome: Outcome) -> None:
        write_atomically(self._file(trial), _OUTCOME.dump_json(outcome).decode())

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, trial: Trial) -> Path:
        return self._folder / f"{_digest(trial)}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
