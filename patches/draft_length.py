from types import ModuleType
from typing import Any

from vllm_accel import settings
from vllm_accel.patching import Feature, Original, Speculation, wraps


class DraftLength(Feature):
    """Lets the scheduler choose each step's draft length, from the acceptance and the step times
    that it measures.
    """

    module = "vllm.v1.core.sched.scheduler"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/spec_decode/dynamic"
    why_not_needed = f"{settings.DRAFT_LENGTH.name} is fixed"

    def needed(self, module: ModuleType) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"

    def required_by(self, speculation: Speculation) -> bool:
        return settings.DRAFT_LENGTH.value() == "auto"

    @wraps("Scheduler.__init__")
    def _then_choose(self, initialize: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        from vllm_accel.compat import configs, lengths
        from vllm_accel.runtime.length import scheduling

        initialize(scheduler, *args, **kwargs)
        if candidates := lengths.in_config(config := scheduler.vllm_config):
            scheduling.DraftLength(scheduler, candidates, configs.ranks_in_step(config)).attach()
