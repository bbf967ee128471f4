"""Bounds the break-even of an engine whose draft length is fixed.

The break-even is the time of a step with the draft over that of a plain step, and such an engine
runs no plain step. The estimate holds for one request, and a result of `tune` for the loads that it
measured. Beyond those, a plain step can only have become slower, so the break-even has risen by no
more than the engine's own steps have slowed down.
"""

import math
from dataclasses import dataclass
from statistics import median, median_low

from vllm_accel.plan.tuned_results import Measured
from vllm_accel.runtime.watch.estimate import Estimate

# Their median ignores a step that also read a prompt, or that came after a pause.
STEPS_IN_A_TIMING = 9


@dataclass(frozen=True)
class Bounds:
    low: float
    high: float


class BreakEven:
    def __init__(self, estimate: Estimate | None, measured: Measured | None) -> None:
        self._estimate, self._measured = estimate, measured
        self.basis = "measured" if measured else "estimated"
        self._steps: list[tuple[int, float]] = []
        self._latest_load, self._latest_seconds = 1, math.inf
        # By requests. The fastest, because a long context would pass for a slow plain step.
        self._fastest_seconds: dict[int, float] = {}

    def time(self, requests: int, seconds: float) -> None:
        """Record a step that verified drafts."""
        self._steps.append((requests, seconds))
        if len(self._steps) == STEPS_IN_A_TIMING:
            loads, times = zip(*self._steps, strict=True)
            self._steps.clear()
            self._latest_load, self._latest_seconds = median_low(loads), median(times)
            fastest = self._fastest_seconds.get(max(loads), math.inf)
            self._fastest_seconds[max(loads)] = min(fastest, self._latest_seconds)

    def bounds(self, length: float, load: int) -> Bounds | None:
        """Return equal bounds where the estimate or the result holds, and None without either."""
        if not (self._measured or self._estimate):
            return None
        reach = max(self._measured.nearest(length).break_even)[0] if self._measured else 1
        known = self._within_reach(length, min(load, reach))
        if load <= reach:
            return known
        # At worst, each request or else each draft token costs a whole step.
        highs = [known.high * load / reach, known.high + length]
        if timed := [requests for requests in self._fastest_seconds if requests <= reach]:
            seconds = self._latest_seconds * max(load / self._latest_load, 1)
            slowdown = seconds / self._fastest_seconds[max(timed)]
            highs.append(self._within_reach(length, max(timed)).high * slowdown)
        return Bounds(known.low, max(known.high, min(highs)))

    def _within_reach(self, length: float, load: int) -> Bounds:
        estimated = self._estimate.break_even(length) if self._estimate else 1
        if self._measured is None:
            return Bounds(estimated, estimated)
        winner = self._measured.nearest(length)
        measured = winner.break_even_at(load)
        scaled = 1 + (measured - 1) * length / winner.draft_length
        low = min(measured, scaled)  # A longer draft costs at least as much as the measured one.
        lighter_than_measured = load < min(winner.break_even)[0]
        return Bounds(min(low, estimated) if lighter_than_measured else low, scaled)
