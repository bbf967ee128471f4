"""One run of tune, from the search spaces to the stored results.

Finished trials are kept in a journal, so that the same command resumes an interrupted run.
"""

import fcntl
import hashlib
import math
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from statistics import median_high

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

_RESULTS = TypeAdapter(list[Measurement])


class Tuning:
    def __init__(self, task: Task, variables: Mapping[str, str], timeout: float) -> None:
        self._task, self._timeout = task, timeout
        processes.announce("Reading the engine's config")
        auto = {settings.DRAFT_LENGTH.name: settings.DRAFT_LENGTH.text() or "auto"}
        spaces, self.unfit = processes.call(search_spaces, task, variables=auto, timeout=timeout)
        self._spaces, self._folder = spaces, Path(next(iter(spaces.values())).folder)
        run = _digest((task, spaces, sorted(variables.items()), version("vllm-accel")))
        self._journal, self.logs = self._folder / f"unfinished-{run}", self._folder / f"{run}.logs"
        self.tiles: list[dict[str, object]] = []
        self.stored: dict[str, str] = {}
        self._seconds: Counter[int] = Counter()  # by a trial's place in the plan

    def space(self, method: str) -> SearchSpace:
        """Return a method's search space. Any of them serves for plain decoding."""
        return self._spaces[method or next(iter(self._spaces))]

    def run(self, with_tiles: bool) -> dict[str, list[Row]]:
        """Rank the methods, each with plain decoding. Raises BlockingIOError if it is under way."""
        for folder in (self._journal, self.logs):
            folder.mkdir(parents=True, exist_ok=True)
        with (self._journal / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._sweep_tiles(with_tiles)
            rows = sweep.sweep(self._spaces, self._trial)
            scores = {m: top.score if (top := ranking.leader(rows, m)) else 0 for m in self._spaces}
            order = sorted(scores, key=scores.__getitem__, reverse=True)
            methods = {m: [row for row in rows if row.setting.method in ("", m)] for m in order}
            for method in reversed(order):  # Drafts of one shape share a file: the best gets it.
                self._store(method, methods[method])
            if not any([row.dropped for row in rows] + [t.get("failure") for t in self.tiles]):
                shutil.rmtree(self.logs, ignore_errors=True)
            shutil.rmtree(self._journal, ignore_errors=True)
        return methods

    def _store(self, method: str, rows: list[Row]) -> None:
        space = self.space(method)
        path = self._folder / space.key.file_name
        if winners := sweep.winners(space, rows):
            ranks = f" on {space.ranks} data-parallel ranks" * (space.ranks > 1)
            about = hidden(f"{method}, for {self._task.target}{ranks}")
            verdict = hidden(ranking.conclusion(rows, method))
            result = tuned_results.Measured(space.key, winners, about, conclusion=verdict)
            write_atomically(path, result.to_json())
            self.stored[method] = str(path)
            return
        wrong = {row.setting.backend for row in rows if row.wrong}
        with suppress(tuned_results.UnusableResult):
            if (earlier := tuned_results.read(path)) and earlier.backends & wrong:
                path.unlink()

    def _sweep_tiles(self, wanted: bool) -> None:
        """Tune our kernels' tiles before the trials, so that they contend as they would serve."""
        spaces = self._spaces.values()
        shapes = dict.fromkeys(shape for space in spaces for shape in space.kernel_shapes)
        lengths = {length + 1 for space in spaces for length in space.contenders}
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

    def _trial(self, place: int, setting: Setting, usual: float) -> list[Measurement]:
        total, began = len(list(sweep.planned(self._spaces))), time.monotonic()
        minutes = math.ceil(median_high(self._seconds.values() or [0]) * (total - place) / 60)
        left = f", about {minutes} min left" if minutes else ""
        again = ", again" if place in self._seconds else ""
        processes.announce(f"[{place + 1}/{total}{left}] {setting}{again}")
        entry, space = self._journal / _digest((place, setting)), self.space(setting.method)
        with suppress(OSError, ValueError):  # A damaged entry is measured again.
            return _RESULTS.validate_json(entry.read_bytes())
        try:
            job = trial.trial, self._task, space, setting, usual
            results = self._call(str(setting), space.variables(setting), *job)
        except ProcessFailure as failure:  # Not kept: it may have been killed, or starved.
            return [Measurement(str(failure))]
        self._seconds[place] += round(time.monotonic() - began)
        write_atomically(entry, _RESULTS.dump_json(results).decode())
        return results

    def _call(
        self, name: str, variables: dict[str, str], function: Callable[..., Result], *args: object
    ) -> Result:
        # The journal has the stored tiles, and no earlier result that would steer a trial.
        variables = variables | {settings.TUNING_DIR.name: str(self._journal)}
        log = processes.log_file(self.logs, name)
        return processes.call(function, *args, variables=variables, log=log, timeout=self._timeout)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
