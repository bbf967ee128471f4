from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields, layout
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps


class DraftTensorNames(Fix):
    """Loads a draft whose tensors lie under `model.`, or has some for which vLLM has no module.
    NeMo Automodel saves that prefix, which vLLM's draft classes add themselves, and ModelOpt saves
    Medusa heads.

    It acts in the loader, because vllm-ascend replaces the draft's own `load_weights`.
    """

    module = "vllm.model_executor.model_loader.default_loader"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/model_executor/models/llama_eagle3.py"
    without = Consequence.CRASH
    precautionary = True

    def required_by(self, speculation: Speculation) -> bool:
        return methods.used_by(speculation) in methods.TRAINED

    @wraps("DefaultModelLoader.get_all_weights", "model_config", "model")
    def as_vllm_names_them(
        self, get: Original, loader: Any, model_config: Any, model: Any, *a: Any, **kw: Any
    ) -> Any:
        weights = get(loader, model_config, model, *a, **kw)
        if not fields.is_built_as_any_draft(vars(model_config.hf_config)):
            return weights
        left_out = _without_a_place(model)
        return ((layout.unwrapped(n), t) for n, t in weights if layout.canonical(n) not in left_out)


def _without_a_place(model: Any) -> set[str]:
    """The built draft has the last word, since a later vLLM may know more tensors than we do."""
    from vllm.config import get_current_vllm_config

    from vllm_accel.plan.apply import plan_of

    plan = plan_of(get_current_vllm_config())
    unused = plan.draft.unused_tensors if plan else ()
    return set(unused) - set(map(layout.canonical, model.state_dict()))
