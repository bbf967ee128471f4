"""One run of tune, from the search spaces to the stored results.

Finished trials are kept in a journal, so that the same command resumes an interrupted run.
"""

import fcntl
import hashlib
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from vllm_accel import settings
from vllm_accel.plan import tuned_results
from vllm_accel.tools import processes
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.processes import ProcessFailure, Result
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.tune import ranking, sweep, trial
from vllm_accel.tools.tune.candidates import search_spaces
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Measurement, SearchSpace, Setting, Task

_MEASUREMENT = TypeAdapter(Measurement)


@dataclass
class TunedMethod:
    space: SearchSpace
    rows: list[Row]
    stored: str | None = None

    @property
    def leader(self) -> Row | None:
        best = ranking.best(self.rows)
        return best if best and best.setting.draft_length else ranking.leader(self.rows)


class Tuning:
    def __init__(self, task: Task, variables: Mapping[str, str], timeout: float) -> None:
        self._task, self._timeout, self._finished = task, timeout, 0
        processes.announce("Reading the engine's config")
        self._spaces, self.unfit = processes.call(search_spaces, task, timeout=timeout)
        self._folder = Path(self._spaces[0].folder)
        run = _digest((task, self._spaces, sorted(variables.items()), version("vllm-accel")))
        self._journal, self.logs = self._folder / f"unfinished-{run}", self._folder / f"{run}.logs"
        self.tiles: list[dict[str, object]] = []
        # The steps of plain decoding, if they are the last thing that was timed.
        self._latest: dict[Setting, dict[int, float]] = {}

    def run(self, with_tiles: bool) -> list[TunedMethod]:
        """Return the methods, the best first. Raises BlockingIOError if this run is under way."""
        for folder in (self._journal, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        with (self._journal / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._sweep_tiles(with_tiles)
            rows = [sweep.sweep(space, partial(self._trial, space)) for space in self._spaces]
            ranking.drop_faulty_backends(rows)
            methods = _best_first(list(map(TunedMethod, self._spaces, rows)))
            for method in reversed(methods):  # Drafts of one shape share a file: the best gets it.
                self._store(method)
            failures = [row.dropped for method in methods for row in method.rows]
            if not any(failures + [tiles.get("failure") for tiles in self.tiles]):
                shutil.rmtree(self.logs, ignore_errors=True)
            shutil.rmtree(self._journal, ignore_errors=True)
        return methods

    def _store(self, method: TunedMethod) -> None:
        space, path = method.space, self._folder / method.space.key.file_name
        if winners := sweep.winners(space, method.rows):
            about = hidden(f"{space.label}, for {self._task.target}")
            write_atomically(path, tuned_results.Measured(space.key, winners, about).to_json())
            method.stored = str(path)
            return
        wrong = {row.setting.backend for row in method.rows if row.wrong}
        with suppress(tuned_results.UnusableResult):
            if (earlier := tuned_results.read(path)) and earlier.backends & wrong:
                path.unlink()

    def _sweep_tiles(self, wanted: bool) -> None:
        """Tune our kernels' tiles before the trials, so that they contend as they would serve."""
        shapes = dict.fromkeys(shape for space in self._spaces for shape in space.kernel_shapes)
        lengths = {length + 1 for space in self._spaces for length in space.contenders}
        for shape in shapes if wanted else ():
            from vllm_accel.tools.tune import tiles  # Ascend's Triton cannot import it.

            processes.announce(name := f"Tiles for {shape}")
            try:
                stored, gain = self._call(name, {}, tiles.sweep, shape, lengths, self._folder)
                self.tiles.append({"layer": str(shape), "stored": stored, "speed_up": gain})
            except ProcessFailure as failure:
                self.tiles.append({"layer": str(shape), "failure": str(failure)})
        with suppress(FileNotFoundError):
            shutil.copytree(self._folder / "tiles", self._journal / "tiles", dirs_exist_ok=True)

    def _trial(
        self, space: SearchSpace, setting: Setting, usual: float, plain: Setting | None, left: int
    ) -> Measurement:
        """Run a trial between two timings of plain decoding, since a machine's speed drifts."""
        # The methods share their trials of plain decoding.
        name = f"{space.label}, {setting}" if setting.draft_length else str(setting)
        entry, self._finished = self._journal / _digest(name), self._finished + 1
        processes.announce(f"[{self._finished}/{self._finished + left}] {name}")
        with suppress(OSError, ValueError):  # A damaged entry is measured again.
            return _MEASUREMENT.validate_json(entry.read_bytes())
        try:
            before = [self._baseline(space, plain)] if plain else []
            job = trial.trial, self._task, space, setting, usual
            result = self._call(name, space.variables(setting), *job)
            if not result.failure:
                self._latest = {setting: result.step_seconds}
                after = [self._baseline(space, plain)] if plain else []
                result = replace(result, baselines=before + after)
        except ProcessFailure as failure:  # Not kept: it may have been killed, or starved.
            return Measurement(str(failure))
        write_atomically(entry, _MEASUREMENT.dump_json(result).decode())
        return result

    def _baseline(self, space: SearchSpace, plain: Setting) -> dict[int, float]:
        if plain not in self._latest:
            job = trial.baseline, self._task, space, plain
            try:
                self._latest = {plain: self._call("baseline", space.variables(plain), *job)}
            except ProcessFailure as failure:
                raise ProcessFailure(f"plain decoding failed beside it: {failure}") from None
        return self._latest[plain]

    def _call(
        self, name: str, variables: dict[str, str], function: Callable[..., Result], *args: object
    ) -> Result:
        # The journal has the stored tiles, and no earlier result that would steer a trial.
        variables = variables | {settings.TUNING_DIR.name: str(self._journal)}
        log = processes.log_file(self.logs, name)
        return processes.call(function, *args, variables=variables, log=log, timeout=self._timeout)


def _best_first(methods: list[TunedMethod]) -> list[TunedMethod]:
    """Sort by the concurrencies that all can hold: a draft's cache may leave too little for one."""
    gains = [method.leader.speed_up for method in methods if method.leader]

    def score(method: TunedMethod) -> float:
        own = method.leader.speed_up if method.leader else {}
        return bool(own) * math.prod(own[n] for n in own if all(n in other for other in gains))

    return sorted(methods, key=score, reverse=True)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
