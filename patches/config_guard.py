from types import ModuleType
from typing import Any

from vllm_accel.patching import Edits, Hook, Original
from vllm_accel.platforms.catalog import current_card


class ConfigGuard(Hook):
    """Lets the planner see an engine's config as the user gave it, and after vLLM has refused it.

    On a platform that is not ours, the plan is made here.
    """

    module = "vllm.config.vllm"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/7823"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.VllmConfig, "__post_init__", _with_a_plan)


def _with_a_plan(build: Original, vllm_config: Any) -> None:
    from vllm_accel.plan import hooks

    hooks.build_config(build, vllm_config, current_card)
