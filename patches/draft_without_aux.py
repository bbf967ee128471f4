from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps

SWITCH = "use_aux_hidden_state_outputs"


class DraftWithoutAux(Fix):
    """Gives the target's final state to a draft that sets `use_aux_hidden_state` to false. vLLM's
    model runner V2 hands every Eagle3 draft three aux states."""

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

    def required_by(self, speculation: Speculation) -> bool:
        eagle3 = methods.used_by(speculation) is methods.EAGLE3
        return eagle3 and not methods.uses_aux_states(speculation)

    @wraps("GPUModelRunner.__init__")
    def then_ask_the_draft(self, initialize: Original, runner: Any, *args: Any, **kw: Any) -> None:
        initialize(runner, *args, **kw)
        speculation = Speculation.from_config(runner.speculative_config)
        if speculation and self.required_by(speculation):
            setattr(runner, SWITCH, False)
