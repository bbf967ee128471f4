from typing import Any

from vllm_accel.methods.eagle import fields
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps


class DraftActivation(Fix):
    """Gives a draft the activation that its `hidden_act` names. vLLM's draft classes have only
    SiLU, and fail on a draft that copied GELU from a Gemma target.

    The draft is built for SiLU, and its activations are exchanged before anything is traced.
    """

    module = "vllm.model_executor.model_loader.base_loader"
    upstream = "https://github.com/vllm-project/speculators/issues/460"
    without = Consequence.CRASH

    def required_by(self, speculation: Speculation) -> bool:
        return _has_another(speculation.draft_fields)

    @wraps("BaseModelLoader.load_model", "vllm_config", "model_config")
    def with_its_activation(
        self, load: Original, loader: Any, vllm_config: Any, model_config: Any, *a: Any, **kw: Any
    ) -> Any:
        config = model_config.hf_config
        if not _has_another(vars(config)):
            return load(loader, vllm_config, model_config, *a, **kw)
        from vllm_accel.runtime.activation import Gated

        name, config.hidden_act = config.hidden_act, "silu"
        try:
            draft = load(loader, vllm_config, model_config, *a, **kw)
        finally:
            config.hidden_act = name
        for layer in draft.model.layers:
            layer.mlp.act_fn = Gated(name)
        return draft


def _has_another(config: Any) -> bool:
    return fields.is_built_as_any_draft(config) and fields.activation(config) != "silu"
