from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Edits, Feature, Original, Speculation


class AcceptanceWatch(Feature):
    """Judges whether any method's speculation pays at the present load, and warns if it does not.

    An engine's process loads plugins inside `EngineCore.__init__`, too late to wrap that.
    """

    module = "vllm.v1.core.sched.scheduler"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/spec_decode/metrics.py"
    in_report_mode = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        # vllm-ascend 0.23 puts a subclass under this name, and not every scheduler derives from it.
        base = next(cls for cls in module.Scheduler.__mro__ if cls.__module__ == module.__name__)
        edits.wrap(base, "__init__", _then_watch)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).proposes


def _then_watch(initialize: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    initialize(scheduler, *args, **kwargs)
    config = scheduler.vllm_config
    if methods.named(getattr(config.speculative_config, "method", None)).proposes:
        from vllm_accel.compat.configs import Setup
        from vllm_accel.plan.apply import plan_of
        from vllm_accel.plan.plan import Plan
        from vllm_accel.runtime.watch.watch import Watch

        Watch(scheduler, Setup.from_config(config), plan_of(config) or Plan()).attach()
