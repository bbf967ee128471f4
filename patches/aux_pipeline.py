from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, probes, wraps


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

    def probe(self, module: ModuleType) -> None:
        pack = module.EagleModelMixin.pack_local_aux_hidden_states
        probes.expect_parameters(pack, "aux_hidden_states")

    def required_by(self, speculation: Speculation) -> bool:
        return methods.uses_aux_states(speculation) and speculation.parallel.pipeline > 1

    @wraps("get_eagle_decoder", in_place=True)
    def our_stage_first(self, get_eagle_decoder: Original, model: Any) -> Any:
        return getattr(model, "aux_stage", None) or get_eagle_decoder(model)
