from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields, layout
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps


class DraftTensorNames(Fix):
    """Loads a draft whose tensors lie under `model.`, as NeMo Automodel saves them. vLLM's draft
    classes add that prefix themselves, and then find no such module.

    It acts in the loader, because vllm-ascend replaces the draft's own `load_weights`.
    """

    module = "vllm.model_executor.model_loader.default_loader"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/llama_eagle3.py"
    without = Consequence.CRASH
    precautionary = True

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation) in methods.TRAINED

    @wraps("DefaultModelLoader.get_all_weights", "model_config", "model")
    def unwrapped(self, get: Original, loader: Any, model_config: Any, *a: Any, **kw: Any) -> Any:
        weights = get(loader, model_config, *a, **kw)
        if not fields.is_built_as_any_draft(vars(model_config.hf_config)):
            return weights
        return ((layout.unwrapped(name), tensor) for name, tensor in weights)
