"""The stat logger that judges acceptance, exports its verdict and warns once."""

from typing import Any

from vllm.v1.metrics.loggers import AggregateStatLoggerBase

from vllm_accel import guard, methods
from vllm_accel.compat.configs import Setup
from vllm_accel.log import get_logger
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.advice import advice
from vllm_accel.runtime.watch.estimate import estimate_cost
from vllm_accel.runtime.watch.metrics import Metrics
from vllm_accel.runtime.watch.verdict import Tally, Verdict

logger = get_logger(__name__)


class Watch(AggregateStatLoggerBase):
    def __init__(self, vllm_config: Any, engine_indexes: list[int], exporter: Any) -> None:
        self._setup, self._plan = Setup.from_config(vllm_config), plan_of(vllm_config) or Plan()
        speculation, self._warned = self._setup.speculation, False
        assert speculation is not None
        basis = self._plan.tuned, methods.used_by(speculation), estimate_cost(speculation)
        length = vllm_config.speculative_config.num_speculative_tokens
        self._tallies = {engine: Tally(length, *basis) for engine in engine_indexes}
        model = vllm_config.model_config.served_model_name
        self._metrics = Metrics(exporter, model, self._plan, engine_indexes)

    def record(self, *args: Any, **kwargs: Any) -> None:
        guard.attempt("acceptance-watch", lambda: self._record(*args, **kwargs))

    def log_engine_initialized(self) -> None:
        """Do nothing: there is no verdict yet."""

    def _record(
        self, scheduler_stats: Any, iteration_stats: Any, *_: Any, engine_idx: int = 0, **__: Any
    ) -> None:
        if (tally := self._tallies.get(engine_idx)) is None:
            return
        if iteration_stats is not None:
            tally.finish(len(iteration_stats.finished_requests))
        if step := scheduler_stats and scheduler_stats.spec_decoding_stats:
            tally.add(step.num_drafts, step.num_draft_tokens, step.num_accepted_tokens_per_pos)
            if counts := getattr(step, "accel_counts", None):
                self._metrics.count(engine_idx, counts)
                drafts, first_accepted = counts[0][::2]
                tally.add_own(drafts, first_accepted)
        # Also after a step without drafts: a request's last may have none.
        if verdict := tally.verdict():
            self._metrics.judged(engine_idx, verdict, tally)
            if verdict is not Verdict.HEALTHY and not self._warned:
                self._warned = True
                layout = self._plan.draft.layout if self._plan.draft.layout_guessed else None
                warning = advice(verdict, tally, self._setup, self._plan.aux_layers, layout)
                logger.warning("%s", warning)
