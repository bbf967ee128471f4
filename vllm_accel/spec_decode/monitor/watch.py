"""The stat logger that judges acceptance, exports its verdict and warns once."""

from typing import TYPE_CHECKING

from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from vllm_accel.compat.configs import Setup
from vllm_accel.log import get_logger
from vllm_accel.spec_decode import methods
from vllm_accel.spec_decode.aux_layers import AuxLayers
from vllm_accel.spec_decode.monitor.advice import advice
from vllm_accel.spec_decode.monitor.verdict import Tally, Verdict
from vllm_accel.spec_decode.tuned import Measured

if TYPE_CHECKING:
    from prometheus_client import Gauge
    from vllm.config import VllmConfig
    from vllm.v1.metrics.stats import IterationStats, SchedulerStats

logger = get_logger(__name__)

METRIC = "vllm:accel_draft_verdict"


class Watch(AggregateStatLoggerBase):
    def __init__(
        self,
        vllm_config: "VllmConfig",
        engine_indexes: list[int],
        gauge_class: type["Gauge"],
        layers: AuxLayers | None,
        tuned: Measured | None,
        guessed_layout: str | None = None,
    ) -> None:
        self._setup, self._layers, self._warned = Setup.of(vllm_config), layers, False
        length = vllm_config.speculative_config.num_speculative_tokens
        self._guessed_layout, method = guessed_layout, methods.of(self._setup.speculation)
        self._tallies = {engine: Tally(length, tuned, method) for engine in engine_indexes}
        gauge = gauge_class(
            name=METRIC,
            documentation="1 for vllm-accel's current verdict on the draft's acceptance, else 0.",
            multiprocess_mode="mostrecent",
            labelnames=["model_name", "engine", "verdict"],
        )
        model = vllm_config.model_config.served_model_name
        self._gauges = {
            engine: {each: gauge.labels(model, str(engine), each.value) for each in Verdict}
            for engine in engine_indexes
        }
        for engine in engine_indexes:
            self._export(engine, Verdict.UNKNOWN)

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
        # Also after a step without drafts: a request's last may have none.
        if verdict := tally.verdict():
            self._export(engine_idx, verdict)
            if verdict is not Verdict.HEALTHY and not self._warned:
                self._warned = True
                said = advice(verdict, tally, self._setup, self._layers, self._guessed_layout)
                logger.warning("%s", said)

    def log_engine_initialized(self) -> None:
        """There is nothing to say yet."""

    def _export(self, engine: int, verdict: Verdict) -> None:
        for each, gauge in self._gauges[engine].items():
            gauge.set(int(each is verdict))
