"""One run of tune, from the candidates to the stored result."""

import math
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from vllm_accel import settings
from vllm_accel.tools import processes, redaction
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.processes import ProcessFailure
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.tune import ranking, sweep, trial
from vllm_accel.tools.tune.candidates import list_candidates
from vllm_accel.tools.tune.journal import Journal
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Candidates, Heads, Outcome, Setting, Swept, Task, Unfit

Result = TypeVar("Result")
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
) -> tuple[list[Tuning], list[Unfit], list[Swept]]:
    """The best method first. `variables` are the user's.

    Raises ProcessFailure, UsageError, AlreadyRunning or OSError.
    """
    progress("Reading the engine's config", 0, 1)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "candidates.log")
        found = processes.call(list_candidates, task, variables={}, log=log, timeout=timeout)
    unfit = [each for each in found if isinstance(each, Unfit)]
    fit = [each for each in found if isinstance(each, Candidates)]
    if not fit:
        raise ProcessFailure(" ".join(f"{each.label}: {each.why}" for each in unfit))
    redaction.remember(fit[0].from_file)
    run = task, fit, sorted(variables.items()), version("vllm-accel")
    with Journal(Path(fit[0].folder), run) as journal:
        trials = _Trials(task, journal, timeout, progress, named=len(found) > 1)
        heads = dict.fromkeys(each for method in fit for each in method.heads if task.tiles)
        swept = []
        if heads:
            from vllm_accel.tools.tune import tiles  # Ascend's Triton cannot import it.

            swept = [trials.sweep_tiles(tiles.sweep, each, fit) for each in heads]
        tunings = ranked([trials.sweep(each) for each in fit])
        progress("Done", trials.finished, trials.finished)
        results = {each.stored: each for each in reversed(tunings) if each.stored}
        for path, tuning in results.items():  # Drafts of one shape share a file: the best gets it.
            if path and (measured := sweep.to_store(tuning.candidates, tuning.rows, task.target)):
                write_atomically(path, measured.to_json())
        dropped = any(row.dropped for each in tunings for row in each.rows)
        if not (dropped or any(each.failure for each in swept)):
            shutil.rmtree(journal.logs, ignore_errors=True)
        journal.discard()
    return tunings, unfit, swept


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
    _latest: tuple[Setting, dict[int, float]] | None = None
    """Plain decoding's steps, if they are the last thing that this process has timed."""

    def sweep(self, candidates: Candidates) -> Tuning:
        result, before = Path(candidates.folder, candidates.key.file_name), self.finished

        def expect(trials: int) -> None:
            self._expected = before + trials

        rows = sweep.sweep(candidates, partial(self._run, candidates), expect)
        stored = result if sweep.to_store(candidates, rows) else None
        return Tuning(candidates, rows, ranking.best(rows), stored, self.journal.logs)

    def sweep_tiles(
        self, function: Callable[..., tuple[str, float]], heads: Heads, methods: list[Candidates]
    ) -> Swept:
        """Before the trials, so that our backends contend as they would serve."""
        self.progress(f"Tiles for {heads}", self.finished, self._expected or 1)
        lengths = tuple({length + 1 for each in methods for length in each.contenders})
        log = self.journal.logs / f"tiles-{re.sub(r'[^0-9a-z]+', '-', str(heads))}.log"
        job = function, heads, lengths, methods[0].folder
        try:
            stored, gain = processes.call(*job, variables={}, log=log, timeout=self.timeout)
        except ProcessFailure as failure:
            return Swept(heads, failure=str(failure))
        file = Path(stored)
        (visible := self.journal.for_trials / file.parent.name).mkdir(exist_ok=True)
        shutil.copy(file, visible)
        return Swept(heads, stored, gain)

    def _run(
        self, candidates: Candidates, setting: Setting, usual: float | None, plain: Setting | None
    ) -> Outcome:
        # The methods share their trials of plain decoding.
        method = candidates.label if setting.draft_length else ""
        outcome = self.journal.get((method, setting))
        name = f"{setting.backends}, draft length {setting.drafting}"
        name = f"{method}, {name}" if method and self.named else name
        self.progress(f"{name} (done earlier)" if outcome else name, self.finished, self._expected)
        if outcome is None:
            try:
                outcome = self._between_baselines(candidates, setting, usual, plain, name)
            except ProcessFailure as failure:  # Not kept: it may have been killed, or starved.
                outcome = Outcome(str(failure))
            else:
                self.journal.put((method, setting), outcome)
        self.finished += 1
        return outcome

    def _between_baselines(
        self,
        candidates: Candidates,
        setting: Setting,
        usual: float | None,
        plain: Setting | None,
        name: str,
    ) -> Outcome:
        """A machine's speed wanders, so a trial counts only against its neighbours in time."""
        before = self._baseline(candidates, plain) if plain else None
        outcome: Outcome = self._call(name, trial.trial, candidates, setting, usual)
        if outcome.failure:
            return outcome
        self._latest = None if setting.draft_length else (setting, outcome.step_seconds)
        if plain and before:
            return replace(outcome, baselines=[before, self._baseline(candidates, plain)])
        return outcome

    def _baseline(self, candidates: Candidates, plain: Setting) -> dict[int, float]:
        if self._latest is None or self._latest[0] != plain:
            try:
                self._latest = plain, self._call("baseline", trial.baseline, candidates, plain)
            except ProcessFailure as failure:
                raise ProcessFailure(
                    f"plain decoding could not be timed by it: {failure}"
                ) from None
        return self._latest[1]

    def _call(
        self,
        name: str,
        function: Callable[..., Result],
        candidates: Candidates,
        setting: Setting,
        *more: object,
    ) -> Result:
        log = self.journal.logs / f"{re.sub(r'[^A-Za-z0-9_]+', '-', hidden(name))[-200:]}.log"
        chosen = candidates.variables(setting)
        chosen[settings.TUNING_DIR.name] = str(self.journal.for_trials)
        job = self.task, candidates, setting, *more
        return processes.call(function, *job, variables=chosen, log=log, timeout=self.timeout)
