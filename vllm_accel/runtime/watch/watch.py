"""The stat logger that judges acceptance, exports its verdict and warns once."""

from typing import TYPE_CHECKING

from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.log import get_logger
from vllm_accel.methods.aux_layers import AuxLayers
from vllm_accel.plan.tuned_results import Measured
from vllm_accel.runtime.lookup import totals as by_source
from vllm_accel.runtime.watch import estimate
from vllm_accel.runtime.watch.advice import advice
from vllm_accel.runtime.watch.metrics import COUNTERS, SOURCES, Metrics
from vllm_accel.runtime.watch.verdict import Tally, Verdict

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats

logger = get_logger(__name__)


class Watch(AggregateStatLoggerBase):
    def __init__(
        self,
        vllm_config: "VllmConfig",
        engine_indexes: list[int],
        metrics: Metrics,
        layers: AuxLayers | None,
        tuned: Measured | None,
        guessed_layout: str | None = None,
    ) -> None:
        self._setup, self._layers, self._warned = Setup.from_config(vllm_config), layers, False
        length = vllm_config.speculative_config.num_speculative_tokens
        self._guessed_layout, method = guessed_layout, methods.used_by(self._setup.speculation)
        assert self._setup.speculation is not None
        estimated = estimate.of(self._setup.speculation)
        self._tallies = {
            engine: Tally(length, tuned, method, estimated) for engine in engine_indexes
        }
        self._metrics = metrics
        self._totals = {engine: [[0] * len(COUNTERS)] * len(SOURCES) for engine in engine_indexes}
        for engine in engine_indexes:
            metrics.begin(engine)

    def record(
        self,
        scheduler_stats: "SchedulerStats | None",
        iteration_stats: "IterationStats | None",
        *_: object,
        engine_idx: int = 0,
        **__: object,
    ) -> None:
        tally = self._tallies.get(engine_idx)
        if tally is None:
            return
        if iteration_stats is not None:
            tally.finish(len(iteration_stats.finished_requests))
        if step := scheduler_stats and scheduler_stats.spec_decoding_stats:
            tally.add(step.num_drafts, step.num_draft_tokens, step.num_accepted_tokens_per_pos)
            if totals := by_source.of(step):
                self._count_by_source(engine_idx, totals)
        # Also after a step without drafts: a request's last may have none.
        if verdict := tally.verdict():
            self._metrics.judged(engine_idx, verdict, tally)
            if verdict is not Verdict.HEALTHY and not self._warned:
                self._warned = True
                said = advice(verdict, tally, self._setup, self._layers, self._guessed_layout)
                logger.warning("%s", said)

    def log_engine_initialized(self) -> None:
        """There is nothing to say yet."""

    def _count_by_source(self, engine: int, totals: list[list[int]]) -> None:
        """`totals` run from the engine's start."""
        before, self._totals[engine] = self._totals[engine], totals
        pairs = zip(before, totals, strict=True)
        new = [[max(b - a, 0) for a, b in zip(*pair, strict=True)] for pair in pairs]
        self._metrics.count(engine, new)
        drafts, _, first_accepted, _ = new[0]
        self._tallies[engine].add_own(drafts, first_accepted)
