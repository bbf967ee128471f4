from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel.patching import Edits, Patch
from vllm_accel.patching.registry import registry
from vllm_accel.releases import LINES
from vllm_accel.spec_decode.capture import targets


class ConfigGuard(Patch):
    """Stops start-up, before any weights load, when the configuration needs a declined patch."""

    module = "vllm.config.speculative"
    touches = ("SpeculativeConfig.__post_init__",)
    tested_on = LINES
    upstream = "https://github.com/vllm-project/vllm-ascend/issues/7823"
    observes = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.SpeculativeConfig, "__post_init__", _then_confirm)


def _then_confirm(post_init: Callable[[Any], Any], speculative: Any) -> Any:
    result = post_init(speculative)
    registry().confirm(speculative)
    targets.check_pipeline(speculative)
    return result
