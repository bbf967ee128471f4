from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Edits, Feature, Original, Speculation, probes


class WatchMetrics(Feature):
    """Exports the plan, and the watch's verdict and counts, on /metrics.

    It is no stat-logger plugin, because the presence of one overrides --disable-log-stats.
    """

    module = "vllm.v1.metrics.loggers"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/metrics/stats.py"
    in_report_mode = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from vllm.v1.engine import EngineCoreOutputs

        from vllm_accel.runtime.watch.transport import WatchedStats

        probes.expect_parameters(module.StatLoggerManager.__init__, "vllm_config")
        edits.wrap(module.StatLoggerManager, "__init__", _then_export)
        # The API server decodes an engine's outputs by these annotations.
        edits.put(EngineCoreOutputs.__annotations__, "scheduler_stats", WatchedStats | None)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).proposes


def _then_export(
    initialize: Original, manager: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    initialize(manager, vllm_config, *args, **kwargs)
    if methods.named(getattr(vllm_config.speculative_config, "method", None)).proposes:
        from vllm_accel.runtime.watch.metrics import Metrics

        exporter = next(logger for logger in manager.stat_loggers if hasattr(logger, "_gauge_cls"))
        manager.stat_loggers.append(Metrics(vllm_config, manager.engine_indexes, exporter))
