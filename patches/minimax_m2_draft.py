from types import ModuleType

from vllm_accel.patching import Consequence, Edits, Fix, Span, Speculation

ARCHITECTURE = "Eagle3MiniMaxM2ForCausalLM"


class MiniMaxM2Draft(Fix):
    """Registers the draft architecture `Eagle3MiniMaxM2ForCausalLM`, which is a Llama-style draft.

    vllm-ascend 0.18.0 stores a bare tuple under this name, which vLLM cannot load.
    """

    module = "vllm.model_executor.models.registry"
    upstream = "https://github.com/vllm-project/vllm/pull/37512"
    releases = Span(fixed="0.20")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        return not hasattr(module.ModelRegistry.models.get(ARCHITECTURE), "load_model_cls")

    def apply(self, module: ModuleType, edits: Edits) -> None:
        models = module.ModelRegistry.models
        edits.put(models, ARCHITECTURE, models["Eagle3LlamaForCausalLM"])

    def required_by(self, speculation: Speculation) -> bool:
        return ARCHITECTURE in (speculation.draft_fields.get("architectures") or ())
