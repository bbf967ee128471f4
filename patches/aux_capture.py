from typing import Any

from vllm_accel import methods
from vllm_accel.methods import aux_layers, targets
from vllm_accel.patching import Consequence, Fix, Original, Speculation, wraps
from vllm_accel.platforms.catalog import current_card


class AuxCapture(Fix):
    """Makes any supported decoder a target for Eagle3, DFlash and DSpark. It gives the draft
    one state for each id, in the draft's order: repeated ids, unsorted ids, layer 0 and the last
    boundary included. These drafts and EAGLE-1's also find the target's embeddings and head under
    any name.

    It works on the model that the worker has just built. By then vllm-ascend has replaced the
    class's setter, and neither has a weight been loaded nor a graph traced.
    """

    module = "vllm.model_executor.model_loader.utils"
    upstream = "https://github.com/sgl-project/sglang/pull/32334"
    without = Consequence.CRASH

    def required_by(self, speculation: Speculation) -> bool:
        if not methods.uses_aux_states(speculation):
            return False
        target = speculation.target
        claims = methods.used_by(speculation).claims(speculation.draft_fields)
        ids = aux_layers.interpret(claims, target.depth).ids
        return targets.is_hooked(target.architecture) or not aux_layers.plain(ids, target.depth)

    @wraps("initialize_model", "vllm_config", in_place=True)
    def then_attach(self, initialize: Original, vllm_config: Any, **kwargs: Any) -> Any:
        from vllm_accel.plan import hooks

        model = initialize(vllm_config, **kwargs)
        hooks.confirm_backends(vllm_config, current_card())
        speculative = vllm_config.speculative_config
        if (speculation := Speculation.from_config(speculative)) is None:
            return model
        from vllm.model_executor.model_loader.utils import get_model_cls

        hooks.confirm_patches(vllm_config, current_card())
        takes_states = methods.uses_aux_states(speculation)
        if not (takes_states or methods.used_by(speculation) in methods.EAGLES):
            return model
        # Drafts come this way too, and so does the language model inside a multimodal target.
        # The model's own type does not tell: Grok's class builds an instance of another.
        model_config = kwargs.get("model_config") or vllm_config.model_config
        model_class = kwargs.get("model_class") or get_model_cls(model_config)
        if model_class is get_model_cls(speculative.target_model_config):
            from vllm_accel.runtime.capture import embeddings, interface

            if takes_states:
                interface.attach(model, vllm_config)
            else:
                embeddings.expose(model)
        return model
