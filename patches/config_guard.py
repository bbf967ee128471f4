from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.compat.configs import Speculation
from vllm_accel.patching import Edits, Patch
from vllm_accel.platforms.catalog import current_card
from vllm_accel.releases import LINES


class ConfigGuard(Patch):
    """Stops start-up, before any weights load, when the configuration needs a declined patch, or
    has pipeline stages that the target's states cannot cross."""

    module = "vllm.config.speculative"
    touches = ("SpeculativeConfig.__post_init__",)
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/7823"
    removable = "vLLM lets a plugin see a speculative config before its validators do"
    optional = True
    observes = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.SpeculativeConfig, "__post_init__", _then_confirm)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation).takes_aux_states


def _then_confirm(post_init: Callable[[Any], Any], speculative: Any) -> Any:
    from vllm_accel.plan import hooks

    result = post_init(speculative)
    hooks.speculation_configured(speculative, current_card())
    return result
