from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel.patching import Edits, Patch, probes
from vllm_accel.spec_decode import config

SWITCH = "use_aux_hidden_state_outputs"


class DraftWithoutAux(Patch):
    """Gives the target's final state to a draft that sets `use_aux_hidden_state` to false. vLLM's
    second model runner hands every Eagle3 draft three aux states."""

    module = "vllm.v1.worker.gpu.model_runner"
    touches = ("GPUModelRunner.__init__",)
    tested_on = ("0.18", "0.23")
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/worker/gpu/model_runner.py#L195"
    )

    def needed(self, module: ModuleType) -> bool:
        initialize = module.GPUModelRunner.__init__
        names = probes.names_used(initialize)
        by_method_alone = "eagle3" in probes.constants_used(initialize)
        return SWITCH in names and by_method_alone and "uses_aux_hidden_states" not in names

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.GPUModelRunner, "__init__", _then_ask_the_draft)

    def required_by(self, speculative: Any) -> bool:
        return speculative.method == "eagle3" and not config.uses_aux_states(speculative)


def _then_ask_the_draft(
    initialize: Callable[..., None], runner: Any, *args: Any, **kw: Any
) -> None:
    initialize(runner, *args, **kw)
    speculative = runner.speculative_config
    if speculative and speculative.method == "eagle3" and not config.uses_aux_states(speculative):
        setattr(runner, SWITCH, False)
