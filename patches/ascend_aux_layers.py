from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.methods.eagle import fields
from vllm_accel.patching import (
    Consequence,
    Fix,
    Misfit,
    Original,
    Span,
    Speculation,
    probes,
    wraps,
)

DEFAULT_GETTER = "get_eagle3_default_aux_hidden_state_layers"
CONFIG_READER = "_get_eagle3_aux_layers_from_config"


class AscendAuxLayers(Fix):
    """Makes vllm-ascend's runner use the draft's top-level layer ids, as vLLM's does. It always
    takes the target's default layers, so a draft trained on others is silently less accurate."""

    module = "vllm_ascend.worker.model_runner_v1"
    upstream = (
        "https://github.com/vllm-project/vllm-ascend/blob/v0.18.0/"
        "vllm_ascend/worker/model_runner_v1.py#L2586"
    )
    releases = Span(fixed="0.19")
    without = Consequence.LESS_SPEED

    def needed(self, module: ModuleType) -> bool:
        names = probes.names_used(module.NPUModelRunner.load_model)
        return DEFAULT_GETTER in names and CONFIG_READER not in names

    def probe(self, module: ModuleType) -> None:
        if "get_model" not in probes.names_used(module.NPUModelRunner.load_model):
            raise Misfit("NPUModelRunner.load_model no longer calls get_model")

    def required_by(self, speculation: Speculation) -> bool:
        return bool(_declared_ids(speculation))

    @wraps("get_model")
    def default_to_draft_ids(self, get_model: Original, *, vllm_config: Any, **kwargs: Any) -> Any:
        model = get_model(vllm_config=vllm_config, **kwargs)
        if ids := _declared_ids(Speculation.from_config(vllm_config.speculative_config)):
            setattr(model, DEFAULT_GETTER, lambda: ids)
        return model


def _declared_ids(speculation: Speculation | None) -> tuple[int, ...]:
    if speculation and methods.uses_aux_states(speculation):
        return fields.claims(speculation.draft_fields).ids
    return ()
