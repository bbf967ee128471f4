"""What the watch exports on vLLM's /metrics."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from vllm_accel.plan import policy, render
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.verdict import Tally, Verdict

SOURCES = ("drafted", "copied")
# In the order of `Lookup.totals`.
COUNTERS = {
    "vllm:accel_proposals": "Proposals that were verified.",
    "vllm:accel_proposed_tokens": "The tokens of those proposals.",
    "vllm:accel_accepted_first_tokens": "Proposals whose first token was accepted.",
    "vllm:accel_accepted_tokens": "Proposed tokens that were accepted.",
}


class Metrics:
    def __init__(self, exporter: Any, model: str, plan: Plan, engines: list[int]) -> None:
        """Use the metric classes of `exporter`, vLLM's Prometheus logger: Ray Serve has others."""

        def gauge(name: str, text: str, *labels: str) -> Any:
            names = ["model_name", "engine", *labels]
            return exporter._gauge_cls(
                name=name, documentation=text, multiprocess_mode="mostrecent", labelnames=names
            )

        self._model = model
        self._verdict = gauge(
            "vllm:accel_draft_verdict",
            "1 for vllm-accel's current verdict on the draft's acceptance, else 0.",
            "verdict",
        )
        self._length = gauge("vllm:accel_acceptance_length", "Tokens a step, at the last verdict.")
        self._break_even = gauge(
            "vllm:accel_break_even", "The acceptance length at which speculation pays.", "basis"
        )
        decided = render.labels(plan) | {"applied": "yes" if policy.applies() else "no"}
        decided["version"] = version("vllm-accel")
        info = gauge("vllm:accel_plan_info", "What vllm-accel has decided.", *decided)
        labels = ["model_name", "engine", "source"]
        self._counters = [
            exporter._counter_cls(name=name, documentation=text, labelnames=labels)
            for name, text in (COUNTERS.items() if plan.features.lookup else ())
        ]
        for engine in engines:
            info.labels(model, str(engine), *decided.values()).set(1)
            self._set_verdict(engine, Verdict.UNKNOWN)

    def judged(self, engine: int, verdict: Verdict, tally: Tally) -> None:
        self._set_verdict(engine, verdict)
        self._length.labels(self._model, str(engine)).set(tally.acceptance_length)
        if tally.break_even is not None:
            self._break_even.labels(self._model, str(engine), tally.basis).set(tally.break_even)

    def count(self, engine: int, by_source: Sequence[Sequence[int]]) -> None:
        for source, figures in zip(SOURCES, by_source, strict=True):
            for counter, figure in zip(self._counters, figures, strict=False):
                counter.labels(self._model, str(engine), source).inc(figure)

    def _set_verdict(self, engine: int, verdict: Verdict) -> None:
        for label in Verdict:
            self._verdict.labels(self._model, str(engine), label.value).set(int(label is verdict))
