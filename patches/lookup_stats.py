from functools import partial
from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.patching import Edits, Feature, Original, Speculation, probes


class LookupStats(Feature):
    """Carries the worker's counts of copied and drafted tokens to /metrics, in one more field of
    the scheduler's statistics.

    The API server imports this module too, and so knows the field before it decodes any.
    """

    module = "vllm.v1.engine.core"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/metrics/stats.py"
    why_not_needed = f"{settings.DRAFT_LOOKUP.name} is off"

    def needed(self, module: ModuleType) -> bool:
        return settings.DRAFT_LOOKUP.value() == "on"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from vllm.v1.metrics.stats import SchedulerStats

        from vllm_accel.runtime.lookup.totals import CountedStats

        probes.expect_parameters(SchedulerStats, "spec_decoding_stats")
        edits.put(SchedulerStats.__annotations__, "spec_decoding_stats", CountedStats | None)
        edits.wrap(module.EngineCore, "__init__", _then_relay)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_LOOKUP.value() == "on"


def _then_relay(initialize: Original, core: Any, *args: Any, **kwargs: Any) -> None:
    """On the instance, since vllm-ascend has schedulers of its own."""
    initialize(core, *args, **kwargs)
    core.scheduler.update_from_output = partial(_with_totals, core.scheduler.update_from_output)


def _with_totals(update: Original, scheduled: Any, output: Any, *rest: Any) -> Any:
    from vllm_accel.runtime.lookup import totals

    by_client = update(scheduled, output, *rest)
    for each in by_client.values():
        totals.into_stats(output, each.scheduler_stats)
    return by_client
