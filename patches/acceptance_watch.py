from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Feature, Original, Speculation, wraps


class AcceptanceWatch(Feature):
    """Judges whether any method's speculation pays at the present load, and warns if it does not.

    An engine's process loads plugins inside `EngineCore.__init__`, too late to wrap that.
    """

    module = "vllm.v1.core.sched.scheduler"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/spec_decode/metrics.py"
    in_report_mode = True

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).proposes

    @wraps("Scheduler.__init__", "vllm_config")
    def _then_watch(self, initialize: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        initialize(scheduler, *args, **kwargs)
        config = scheduler.vllm_config
        if methods.named(getattr(config.speculative_config, "method", None)).proposes:
            from vllm_accel.compat.configs import Setup
            from vllm_accel.plan.apply import plan_of
            from vllm_accel.plan.plan import Plan
            from vllm_accel.runtime.watch.watch import Watch

            Watch(scheduler, Setup.from_config(config), plan_of(config) or Plan()).attach()
