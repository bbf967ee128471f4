"""Judges whether speculation pays at the present load."""

import math
from dataclasses import dataclass, replace
from enum import Enum

from vllm_accel.methods import Method
from vllm_accel.runtime.length.controller import Report
from vllm_accel.runtime.watch.break_even import BreakEven
from vllm_accel.runtime.watch.tally import Tally


class Verdict(Enum):
    UNKNOWN = "unknown"
    HEALTHY = "healthy"
    UNMEASURED = "unmeasured"
    UNDER_BREAK_EVEN = "under_break_even"
    COLLAPSED = "collapsed"


@dataclass(frozen=True)
class Judgement:
    """A figure that is not known is NaN, as on /metrics."""

    verdict: Verdict
    break_even: float = math.nan
    basis: str | None = None
    speed_up: float = math.nan


@dataclass(frozen=True)
class Judge:
    method: Method
    tally: Tally
    break_even: BreakEven

    def judgement(self, report: Report | None = None) -> Judgement:
        """`report` is for an engine whose draft length varies."""
        timed = report and self._by_step_times(report)
        if not self.tally.has_enough_drafts:
            return timed or Judgement(Verdict.UNKNOWN)
        judgement = timed or self._by_bounds()
        if self.tally.first_token_rate < self.method.collapsed_below:
            return replace(judgement, verdict=Verdict.COLLAPSED)
        return judgement

    @property
    def blames_the_draft(self) -> bool:
        """Tell whether so few tokens are accepted that neither load nor length is the cause."""
        cheapest = self.break_even.bounds(length=1, load=1)
        enough = max(2 * self.method.collapsed_below, cheapest.low - 1 if cheapest else 0)
        return self.tally.first_token_rate < enough

    def _by_step_times(self, report: Report) -> Judgement | None:
        """Drafting nothing is a fault only of a draft that is weak, or of no use at any load."""
        tally = self.tally
        unused = report.length == 0 and tally.seldom_drafts and self.method.has_draft
        weak = tally.has_enough_drafts and self.blames_the_draft
        useless = unused and (weak or tally.serves_one_request)
        verdict = Verdict.UNDER_BREAK_EVEN if useless else Verdict.HEALTHY
        if report.break_even and report.speed_up:
            return Judgement(verdict, report.break_even, "timed", report.speed_up)
        return Judgement(verdict, speed_up=1) if report.length == 0 else None

    def _by_bounds(self) -> Judgement:
        tally, basis = self.tally, self.break_even.basis
        bounds = self.break_even.bounds(tally.draft_length, tally.load)
        if bounds is None:
            return Judgement(Verdict.UNMEASURED)
        low, high, gained = bounds.low, bounds.high, tally.acceptance_length
        if tally.acceptance_length_at_best < low:
            return Judgement(Verdict.UNDER_BREAK_EVEN, low, basis, gained / low)
        if low == high:
            return Judgement(Verdict.HEALTHY, low, basis, gained / low)
        if gained >= high:
            return Judgement(Verdict.HEALTHY, high, "upper_bound", gained / high)
        return Judgement(Verdict.UNMEASURED, high, "upper_bound")
