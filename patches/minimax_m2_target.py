from types import ModuleType

from vllm_accel import methods
from vllm_accel.patching import Consequence, Edits, Fix, Span, Speculation


class MiniMaxM2Target(Fix):
    """MiniMax-M2 and M2.5 hand their aux hidden states to an Eagle3 draft.

    As a base class, so that vllm-ascend can put its own setter on the model before or after us.
    """

    module = "vllm.model_executor.models.minimax_m2"
    upstream = "https://github.com/vllm-project/vllm/pull/37512"
    releases = Span(fixed="0.20")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        from vllm.model_executor.models.interfaces import supports_eagle3

        return not supports_eagle3(module.MiniMaxM2ForCausalLM)

    def apply(self, module: ModuleType, edits: Edits) -> None:
        from vllm_accel.runtime.capture.states import OffersAuxStates

        model_class = module.MiniMaxM2ForCausalLM
        edits.replace(model_class, "__bases__", (*model_class.__bases__, OffersAuxStates))

    def required_by(self, speculation: Speculation) -> bool:
        wanted = methods.uses_aux_states(speculation)
        return wanted and speculation.target.architecture == "MiniMaxM2ForCausalLM"
