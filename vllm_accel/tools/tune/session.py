"""One run of tune, from the candidates to the stored result."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from vllm_accel import settings
from vllm_accel.tools import processes
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.tune import ranking, sweep
from vllm_accel.tools.tune.candidates import list_candidates
from vllm_accel.tools.tune.journal import Journal, write_atomically
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Candidates, Outcome, Setting, Task, Unfit
from vllm_accel.tools.tune.trial import trial

Progress = Callable[[str, int, int], None]
"""Hears what is being done, how many trials are finished, and how many are expected."""


@dataclass(frozen=True)
class Tuning:
    """Of one method."""

    candidates: Candidates
    rows: list[Row]
    best: Row | None
    """None if the target ran with no backend."""
    stored: Path | None
    logs: Path

    @property
    def leader(self) -> Row | None:
        """The best that speculates."""
        own = self.best if self.best and self.best.setting.draft_length else None
        return own or ranking.best(row for row in self.rows if row.setting.draft_length)


def tune(
    task: Task, variables: Mapping[str, str], timeout: float, progress: Progress
) -> tuple[list[Tuning], list[Unfit]]:
    """The best method first. `variables` are the user's.

    Raises ProcessFailure, UsageError or OSError.
    """
    progress("Reading the engine's config", 0, 1)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "candidates.log")
        found = processes.call(list_candidates, task, variables={}, log=log, timeout=timeout)
    unfit = [each for each in found if isinstance(each, Unfit)]
    fit = [each for each in found if isinstance(each, Candidates)]
    if not fit:
        raise ProcessFailure(" ".join(f"{each.label}: {each.why}" for each in unfit))
    run = task, fit, sorted(variables.items()), version("vllm-accel")
    journal = Journal(Path(fit[0].folder), run)
    trials = _Trials(task, journal, timeout, progress, named=len(found) > 1)
    tunings = ranked([trials.sweep(each) for each in fit])
    progress("Done", trials.finished, trials.finished)
    results = {each.stored: each for each in reversed(tunings) if each.stored}
    for path, tuning in results.items():  # Drafts of one shape share a file, which the best gets.
        if path and (measured := sweep.to_store(tuning.candidates, tuning.rows)):
            write_atomically(path, measured.to_json())
    journal.discard()
    for logs in {each.logs for each in tunings}:
        if not any(row.dropped for each in tunings if each.logs == logs for row in each.rows):
            shutil.rmtree(logs, ignore_errors=True)
    return tunings, unfit


def ranked(tunings: list[Tuning]) -> list[Tuning]:
    """At the concurrencies that all can hold: a draft's cache may leave too little for one."""
    leaders = [each.leader for each in tunings if each.leader]
    shared = set.intersection(*(set(each.speed_up) for each in leaders)) if leaders else set()

    def score(tuning: Tuning) -> float:
        leader = tuning.leader
        return math.prod(leader.speed_up[each] for each in shared) if leader else 0

    return sorted(tunings, key=score, reverse=True)


@dataclass
class _Trials:
    task: Task
    journal: Journal
    timeout: float
    progress: Progress
    named: bool
    """Whether there are several methods to tell apart."""
    finished: int = 0
    _expected: int = 0

    def sweep(self, candidates: Candidates) -> Tuning:
        result, before = Path(candidates.folder, candidates.key.file_name), self.finished
        logs = result.with_suffix(".logs")
        logs.mkdir(exist_ok=True)

        def expect(trials: int) -> None:
            self._expected = before + trials

        rows = sweep.sweep(candidates, partial(self._run, candidates, logs), expect)
        stored = result if sweep.to_store(candidates, rows) else None
        return Tuning(candidates, rows, ranking.best(rows), stored, logs)

    def _run(
        self, candidates: Candidates, logs: Path, setting: Setting, usual_step: float | None
    ) -> Outcome:
        # Plain decoding is timed once, so every method is measured against the same baseline.
        method = candidates.label if setting.draft_length else ""
        outcome = self.journal.get((method, setting))
        name = f"{setting.backends}, draft length {setting.drafting}"
        name = f"{method}, {name}" if method and self.named else name
        self.progress(f"{name} (done earlier)" if outcome else name, self.finished, self._expected)
        if outcome is None:
            log = logs / f"{re.sub(r'[^A-Za-z0-9_]+', '-', name)[-200:]}.log"
            # An earlier result must not steer the backends that a trial leaves to the rules.
            chosen = candidates.variables(setting) | {settings.TUNING_DIR.name: os.devnull}
            job = trial, self.task, candidates, setting, usual_step
            try:
                outcome = processes.call(*job, variables=chosen, log=log, timeout=self.timeout)
            except ProcessFailure as failure:
                outcome = Outcome(str(failure))
            self.journal.put((method, setting), outcome)
        self.finished += 1
        return outcome
