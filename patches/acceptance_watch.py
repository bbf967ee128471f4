from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.patching import Edits, Feature, Original, Speculation, probes


class AcceptanceWatch(Feature):
    """Judges any method's acceptance from vLLM's own statistics, exports the verdict on
    /metrics, and warns once if the draft does not pay.

    It is no stat-logger plugin, because the presence of one overrides --disable-log-stats.
    """

    module = "vllm.v1.metrics.loggers"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/spec_decode/metrics.py"
    in_report_mode = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        probes.expect_parameters(module.StatLoggerManager.__init__, "vllm_config")
        edits.wrap(module.StatLoggerManager, "__init__", _then_watch)
        if settings.DRAFT_LOOKUP.value() == "on":
            from vllm_accel.runtime.lookup.counts import CountedStats

            # The API server decodes the scheduler's statistics by these annotations.
            kinds = module.SchedulerStats.__annotations__
            edits.put(kinds, "spec_decoding_stats", CountedStats | None)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).proposes


def _then_watch(
    initialize: Original, manager: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    initialize(manager, vllm_config, *args, **kwargs)
    if methods.named(getattr(vllm_config.speculative_config, "method", None)).proposes:
        from vllm_accel.runtime.watch.watch import Watch

        exporter = next(logger for logger in manager.stat_loggers if hasattr(logger, "_gauge_cls"))
        manager.stat_loggers.append(Watch(vllm_config, manager.engine_indexes, exporter))
