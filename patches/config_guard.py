from typing import Any

from vllm_accel.patching import Hook, Original, wraps
from vllm_accel.platforms.catalog import current_card


class ConfigGuard(Hook):
    """Lets the planner see an engine's config as the user gave it, and after vLLM has refused it.

    On a platform that is not ours, the plan is made here.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/7823"

    @wraps("VllmConfig.__post_init__")
    def with_a_plan(self, build: Original, vllm_config: Any) -> None:
        from vllm_accel.plan import hooks

        hooks.build_config(build, vllm_config, current_card)
