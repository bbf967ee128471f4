from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Edits, Hook, Original, Speculation
from vllm_accel.platforms.catalog import current_card


class ConfigGuard(Hook):
    """Stops start-up, before any weights load, when the configuration needs a declined patch, or
    has pipeline stages that the target's states cannot cross."""

    module = "vllm.config.speculative"
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/7823"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.SpeculativeConfig, "__post_init__", _then_confirm)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).takes_aux_states


def _then_confirm(post_init: Original, speculative: Any) -> Any:
    from vllm_accel.plan import hooks

    result = post_init(speculative)
    hooks.speculation_configured(speculative, current_card())
    return result
