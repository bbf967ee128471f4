from vllm_accel import methods, settings
from vllm_accel.patching import Feature, Speculation


class LookupStats(Feature):
    """Counts copied and drafted tokens apart, for the watch and /metrics.

    It changes no code: while it is on, the plan has the watch take lookup's counts.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/metrics/stats.py"

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).has_draft and settings.DRAFT_LOOKUP.value() == "on"
