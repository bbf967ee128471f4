"""One run of tune, from the candidates to the stored result."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from vllm_accel import settings
from vllm_accel.tools import processes
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.tune import ranking, sweep
from vllm_accel.tools.tune.candidates import list_candidates
from vllm_accel.tools.tune.journal import Journal, write_atomically
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Candidates, Outcome, Setting, Task
from vllm_accel.tools.tune.trial import trial

Progress = Callable[[str, int, int], None]
"""Hears what is being done, how many trials are finished, and how many are expected."""


@dataclass(frozen=True)
class Tuning:
    candidates: Candidates
    rows: list[Row]
    best: Row | None
    """None if the target ran with no backend."""
    stored: Path | None
    logs: Path


def tune(task: Task, variables: Mapping[str, str], timeout: float, progress: Progress) -> Tuning:
    """`variables` are the user's. Raises ProcessFailure, UsageError or OSError."""
    progress("Reading the engine's config", 0, 1)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "candidates.log")
        candidates = processes.call(list_candidates, task, variables={}, log=log, timeout=timeout)
    result = Path(candidates.folder, candidates.key.file_name)
    journal = Journal(
        result.parent, (task, candidates, sorted(variables.items()), version("vllm-accel"))
    )
    logs = result.with_suffix(".logs")
    logs.mkdir(exist_ok=True)
    finished = expected = 0

    def expect(trials: int) -> None:
        nonlocal expected
        expected = trials

    def run(setting: Setting, usual_step: float | None) -> Outcome:
        nonlocal finished
        outcome = journal.get(setting)
        name = f"{setting.backends}, draft length {setting.drafting}"
        progress(f"{name} (done earlier)" if outcome else name, finished, expected)
        if outcome is None:
            log = logs / f"{re.sub(r'[^A-Za-z0-9_]+', '-', name)}.log"
            # An earlier result must not steer the backends that a trial leaves to the rules.
            chosen = candidates.variables(setting) | {settings.TUNING_DIR.name: os.devnull}
            job = trial, task, candidates, setting, usual_step
            try:
                outcome = processes.call(*job, variables=chosen, log=log, timeout=timeout)
            except ProcessFailure as failure:
                outcome = Outcome(str(failure))
            journal.put(setting, outcome)
        finished += 1
        return outcome

    rows = sweep.sweep(candidates, run, expect)
    progress("Done", finished, finished)
    if measured := sweep.to_store(candidates, rows):
        write_atomically(result, measured.to_json())
    journal.discard()
    if not any(each.dropped for each in rows):
        shutil.rmtree(logs, ignore_errors=True)
    return Tuning(candidates, rows, ranking.best(rows), result if measured else None, logs)
