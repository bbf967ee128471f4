from types import ModuleType
from typing import Any

from vllm_accel import methods, settings
from vllm_accel.patching import Feature, Original, Speculation, wraps


class LookupStats(Feature):
    """Carries the worker's counts of copied and drafted tokens to /metrics, in the scheduler's
    statistics.

    An engine's process loads plugins inside `EngineCore.__init__`, too late to wrap that.
    """

    module = "vllm.v1.core.sched.scheduler"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/metrics/stats.py"
    why_not_needed = f"{settings.DRAFT_LOOKUP.name} is off"

    def needed(self, module: ModuleType) -> bool:
        return settings.DRAFT_LOOKUP.value() == "on"

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_LOOKUP.value() == "on"

    @wraps("Scheduler.__init__")
    def _then_relay(self, initialize: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap the instance's method, which vllm-ascend's schedulers override."""
        from vllm_accel.runtime.lookup import counts

        initialize(scheduler, *args, **kwargs)
        scheduler.update_from_output = counts.with_counts(scheduler.update_from_output)
