"""Keeps the trials of an unfinished run, so that the same command resumes it."""

import hashlib
import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from vllm_accel.tools.tune.records import Outcome, Setting

Trial = tuple[str, Setting]
"""The method's label, and the setting."""


class Journal:
    def __init__(self, parent: Path, run: object) -> None:
        """`run` is everything that a trial's outcome depends on."""
        self._folder = parent / f"unfinished-{_digest(run)}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def get(self, trial: Trial) -> Outcome | None:
        """None also for a damaged entry, which is then measured again."""
        try:
            outcome = Outcome(**json.loads(self._file(trial).read_bytes()))
            steps = {int(key): float(value) for key, value in outcome.step_seconds.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return None
        return replace(outcome, step_seconds=steps)

    def put(self, trial: Trial, outcome: Outcome) -> None:
        write_atomically(self._file(trial), json.dumps(asdict(outcome)))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, trial: Trial) -> Path:
        return self._folder / f"{_digest(trial)}.json"


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
