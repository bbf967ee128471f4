from typing import Any

from vllm_accel.patching import Feature, Original, wraps
from vllm_accel.patching.auto_length import ForAutoLength


class DraftLength(ForAutoLength, Feature):
    """Lets the scheduler choose each step's draft length, from the acceptance and the step times
    that it measures, but stays idle on vLLM 0.34, as do the other `draft-length` patches.
    """

    module = "vllm.v1.core.sched.scheduler"
    upstream = "https://github.com/vllm-project/vllm/tree/v0.35.0/vllm/v1/spec_decode/dynamic"

    @wraps("Scheduler.__init__")
    def _then_choose(self, initialize: Original, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        from vllm_accel.compat import configs, lengths
        from vllm_accel.runtime.length import scheduling

        initialize(scheduler, *args, **kwargs)
        if candidates := lengths.in_config(config := scheduler.vllm_config):
            scheduling.DraftLength(scheduler, candidates, configs.ranks_in_step(config)).attach()
