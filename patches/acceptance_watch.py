from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.log import get_logger
from vllm_accel.patching import Edits, Feature, Original, Speculation, probes

logger = get_logger(__name__)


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

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).proposes


def _then_watch(
    initialize: Original, manager: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    initialize(manager, vllm_config, *args, **kwargs)
    if not methods.named(getattr(vllm_config.speculative_config, "method", None)).proposes:
        return
    try:
        from importlib.metadata import version

        from vllm_accel.plan import policy, render
        from vllm_accel.plan.apply import plan_of
        from vllm_accel.plan.plan import Plan
        from vllm_accel.runtime.watch.metrics import Metrics
        from vllm_accel.runtime.watch.watch import Watch

        exporter = next(each for each in manager.stat_loggers if hasattr(each, "_gauge_cls"))
        plan, engines = plan_of(vllm_config) or Plan(), manager.engine_indexes
        known = (
            plan.aux_layers,
            plan.tuned,
            plan.draft.layout if plan.draft.layout_guessed else None,
        )
        labels = render.labels(plan) | {"applied": "yes" if policy.applies() else "no"}
        labels |= {"version": version("vllm-accel")}
        metrics = Metrics(
            exporter, vllm_config.model_config.served_model_name, labels, plan.features.lookup
        )
        watch = Watch(vllm_config, engines, metrics, *known)
    except Exception as error:  # A server that works must not fail for want of a watch.
        logger.warning("vllm-accel cannot watch the draft's acceptance on this vLLM: %r", error)
    else:
        manager.stat_loggers.append(watch)
