"""The stat logger that exports what the engines' watches send on vLLM's /metrics."""

from importlib.metadata import version
from itertools import product
from typing import Any

from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from vllm_accel import guard
from vllm_accel.plan import policy, render
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.transport import Reading
from vllm_accel.runtime.watch.verdict import Verdict

SOURCES = ("drafted", "copied")
# In the order of `Lookup.totals`.
LOOKUP_COUNTERS = {
    "vllm:accel_proposals": "Proposals that were verified.",
    "vllm:accel_proposed_tokens": "The tokens of those proposals.",
    "vllm:accel_accepted_first_tokens": "Proposals whose first token was accepted.",
    "vllm:accel_accepted_tokens": "Proposed tokens that were accepted.",
}


class Metrics(AggregateStatLoggerBase):
    def __init__(self, vllm_config: Any, engine_indexes: list[int], exporter: Any) -> None:
        """Use the metric classes of `exporter`, vLLM's Prometheus logger: Ray Serve has others."""

        def gauge(name: str, text: str, *labels: str) -> Any:
            names = ["model_name", "engine", *labels]
            return exporter._gauge_cls(
                name=name, documentation=text, multiprocess_mode="mostrecent", labelnames=names
            )

        def counter(name: str, text: str, *labels: str) -> Any:
            names = ["model_name", "engine", *labels]
            return exporter._counter_cls(name=name, documentation=text, labelnames=names)

        plan, model = plan_of(vllm_config) or Plan(), vllm_config.model_config.served_model_name
        self._engines = {index: (model, str(index)) for index in engine_indexes}
        self._verdict = gauge(
            "vllm:accel_draft_verdict",
            "1 for vllm-accel's current verdict on the draft's acceptance, else 0.",
            "verdict",
        )
        self._length = gauge("vllm:accel_acceptance_length", "Tokens a step, at the last verdict.")
        self._break_even = gauge(
            "vllm:accel_break_even", "The acceptance length at which speculation pays.", "basis"
        )
        self._speed_up = gauge("vllm:accel_speed_up", "The estimated speed-up over no speculation.")
        self._steps = counter(
            "vllm:accel_decode_steps", "Steps that read no prompt.", "draft_length", "graph"
        )
        self._lookup = [counter(name, text, "source") for name, text in LOOKUP_COUNTERS.items()]
        decided = render.labels(plan) | {"applied": "yes" if policy.applies() else "no"}
        decided["version"] = version("vllm-accel")
        info = gauge("vllm:accel_plan_info", "What vllm-accel has decided.", *decided)
        for engine in self._engines.values():
            info.labels(*engine, *decided.values()).set(1)
            self._set_verdict(engine, Verdict.UNKNOWN.value)
            # So that a share of 0 is no gap in a dashboard.
            for length, graph in product((0, plan.tokens), ("inside", "outside")):
                self._steps.labels(*engine, str(length), graph)

    def record(self, *args: Any, **kwargs: Any) -> None:
        guard.attempt("watch-metrics", lambda: self._record(*args, **kwargs))

    def log_engine_initialized(self) -> None:
        """Do nothing: there is no verdict yet."""

    def _record(self, scheduler_stats: Any, *_: Any, engine_idx: int = 0, **__: Any) -> None:
        if not scheduler_stats or not (engine := self._engines.get(engine_idx)):
            return
        if (step := getattr(scheduler_stats, "accel_step", None)) is None:
            if scheduler_stats.spec_decoding_stats:  # The engine drafts, and its watch is off.
                self._set_verdict(engine, Verdict.UNKNOWN.value)
            return
        if step.draft_length is not None:
            self._steps.labels(*engine, str(step.draft_length), step.graph).inc()
        for source, figures in zip(SOURCES, step.lookup_counts or (), strict=False):
            for counter, figure in zip(self._lookup, figures, strict=True):
                counter.labels(*engine, source).inc(figure)
        if step.reading:
            self._show(engine, step.reading)

    def _show(self, engine: tuple[str, str], reading: Reading) -> None:
        self._set_verdict(engine, reading.verdict)
        self._length.labels(*engine).set(reading.acceptance_length)
        self._speed_up.labels(*engine).set(reading.speed_up)
        for basis, value in reading.break_even.items():
            self._break_even.labels(*engine, basis).set(value)

    def _set_verdict(self, engine: tuple[str, str], current: str) -> None:
        for verdict in Verdict:
            self._verdict.labels(*engine, verdict.value).set(int(verdict.value == current))
