from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Edits, Fix, Original, Span, Speculation, probes

SWITCH = "use_aux_hidden_state_outputs"


class DraftWithoutAux(Fix):
    """Gives the target's final state to a draft that sets `use_aux_hidden_state` to false. vLLM's
    second model runner hands every Eagle3 draft three aux states."""

    module = "vllm.v1.worker.gpu.model_runner"
    upstream = (
        "https://github.com/vllm-project/vllm/blob/v0.23.0/vllm/v1/worker/gpu/model_runner.py#L195"
    )
    releases = Span(fixed="0.24")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        initialize = module.GPUModelRunner.__init__
        names = probes.names_used(initialize)
        by_method_alone = methods.EAGLE3.name in probes.constants_used(initialize)
        return SWITCH in names and by_method_alone and "uses_aux_hidden_states" not in names

    def apply(self, module: ModuleType, edits: Edits) -> None:
        edits.wrap(module.GPUModelRunner, "__init__", _then_ask_the_draft)

    def required_by(self, speculation: Speculation) -> bool:
        return _declines_states(speculation)


def _declines_states(speculation: Speculation) -> bool:
    method = methods.used_by(speculation)
    return method is methods.EAGLE3 and not methods.uses_aux_states(speculation)


def _then_ask_the_draft(initialize: Original, runner: Any, *args: Any, **kw: Any) -> None:
    initialize(runner, *args, **kw)
    speculation = Speculation.from_config(runner.speculative_config)
    if speculation and _declines_states(speculation):
        setattr(runner, SWITCH, False)
