from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Edits, Fix, Original, Span, Speculation, probes


class AuxPipeline(Fix):
    """Lets aux states cross pipeline stages for the targets that have not opted in to vLLM's relay,
    MiniMax-M2 and DeepSeek-V3 among them.

    Older releases have no relay to join, and are refused at configuration time.
    """

    module = "vllm.model_executor.models.interfaces"
    upstream = "https://github.com/vllm-project/vllm/pull/45985"
    releases = Span(began="0.35")
    without = Consequence.CRASH
    precautionary = True

    def needed(self, module: ModuleType) -> bool:
        return hasattr(module, "get_eagle_decoder")

    def apply(self, module: ModuleType, edits: Edits) -> None:
        probes.expect_parameters(
            module.EagleModelMixin.pack_local_aux_hidden_states, "aux_hidden_states"
        )
        # In place, because the runner has imported it by name.
        edits.wrap_in_place(probes.defined_in(module, module.get_eagle_decoder), _our_stage_first)

    def required_by(self, speculation: Speculation) -> bool:
        return methods.uses_aux_states(speculation) and speculation.parallel.pipeline > 1


def _our_stage_first(get_eagle_decoder: Original, model: Any) -> Any:
    return getattr(model, "aux_stage", None) or get_eagle_decoder(model)
