"""Follows a scheduler's steps, judges them, and logs each kind of trouble once."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from vllm_accel import guard, methods
from vllm_accel.compat.configs import Setup
from vllm_accel.log import get_logger
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.length import scheduling
from vllm_accel.runtime.length.controller import Report
from vllm_accel.runtime.watch.advice import advice
from vllm_accel.runtime.watch.break_even import BreakEven
from vllm_accel.runtime.watch.estimate import estimate_cost
from vllm_accel.runtime.watch.tally import Tally
from vllm_accel.runtime.watch.transport import Reading, Step, WatchedStats
from vllm_accel.runtime.watch.verdict import Judge, Verdict

logger = get_logger(__name__)


class Watch:
    def __init__(self, scheduler: Any, setup: Setup, plan: Plan) -> None:
        assert setup.speculation is not None
        self._scheduler, self._setup, self._plan = scheduler, setup, plan
        method = methods.used_by(setup.speculation)
        self._tally = Tally(setup.speculation.tokens)
        self._break_even = BreakEven(estimate_cost(setup.speculation), plan.tuned)
        self._judge = Judge(method, self._tally, self._break_even)
        # Proposals without a draft differ in length, and so cannot have full graphs.
        self._graphs = (
            ("FULL",) if setup.full_graphs and method.has_draft else ("FULL", "PIECEWISE")
        )
        self._has_a_table = setup.speculation.scheduled
        self._last_output = time.perf_counter()
        self._lookup_totals: list[list[int]] = []
        self._break_evens: dict[str, float] = {}
        self._logged = {Verdict.UNKNOWN, Verdict.HEALTHY}

    def attach(self) -> None:
        """Wrap the instance's method, which vllm-ascend's schedulers override."""
        update = self._scheduler.update_from_output
        self._scheduler.update_from_output = guard.wrap("acceptance-watch", self._observe, update)

    def _observe(self, update: Callable[..., Any], scheduled: Any, output: Any, *args: Any) -> Any:
        by_client = update(scheduled, output, *args)
        for outputs in by_client.values():
            if stats := outputs.scheduler_stats:
                step = self._shape(scheduled, stats.cudagraph_stats)
                step.lookup_counts = self._new_lookup_counts(output)
                self._count(scheduled, stats.spec_decoding_stats, step.lookup_counts)
                step.reading = self._reading() if self._tally.verdict_is_due else None
                if self._plan.watching.turns_on_graph_stats:
                    stats.cudagraph_stats = None  # vLLM would log a table of them.
                outputs.scheduler_stats = WatchedStats.from_stats(stats, step)
        return by_client

    def _shape(self, scheduled: Any, graph_stats: Any) -> Step:
        requests = len(scheduled.num_scheduled_tokens)
        lengths = list(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        if not requests or scheduled.total_num_scheduled_tokens > requests + sum(lengths):
            return Step()
        step = Step(max(lengths, default=0))
        if graph_stats:
            step.graph = "inside" if graph_stats.runtime_mode in self._graphs else "outside"
        return step

    def _new_lookup_counts(self, output: Any) -> list[list[int]] | None:
        totals = self._plan.watching.counts_lookup and getattr(output, "accel_totals", None)
        if not totals:
            return None
        # The first totals are of the worker's warm-up.
        before, self._lookup_totals = self._lookup_totals or totals, totals
        return np.subtract(totals, before).clip(0).tolist()

    def _count(self, scheduled: Any, drafts: Any, lookup_counts: list[list[int]] | None) -> None:
        began, self._last_output = self._last_output, time.perf_counter()
        requests = len(scheduled.num_scheduled_tokens)
        self._tally.step(requests, len(scheduled.finished_req_ids))
        if drafts:
            accepted = drafts.num_accepted_tokens_per_pos
            self._tally.add(requests, drafts.num_drafts, drafts.num_draft_tokens, accepted)
            if not (self._has_a_table or self._controller):  # Only steps at one length compare.
                self._break_even.time(requests, self._last_output - began)
        if lookup_counts:
            proposals, _, first_accepted, _ = lookup_counts[0]
            self._tally.add_own(proposals, first_accepted)

    @property
    def _controller(self) -> scheduling.DraftLength | None:
        working = scheduling.PART not in guard.failures
        return getattr(self._scheduler, "accel_length", None) if working else None

    def _report(self) -> Report | None:
        if self._controller:
            return self._controller.report()
        return Report(0, None, None) if self._has_a_table and self._tally.seldom_drafts else None

    def _reading(self) -> Reading:
        judgement = self._judge.judgement(self._report())
        verdict, basis = judgement.verdict, judgement.basis
        about_to_be_timed = verdict is Verdict.UNMEASURED and self._controller
        if verdict not in self._logged and not about_to_be_timed:
            self._logged.add(verdict)
            level = logging.INFO if verdict is Verdict.UNMEASURED else logging.WARNING
            logger.log(level, "%s", advice(judgement, self._judge, self._setup, self._plan))
        self._break_evens = dict.fromkeys(self._break_evens, math.nan)
        if basis:
            self._break_evens[basis] = judgement.break_even
        gained = self._tally.acceptance_length
        self._tally.fade()
        return Reading(verdict.value, gained, judgement.speed_up, self._break_evens)
