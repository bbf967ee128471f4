import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_accel.patching import Edits, Patch, probes
from vllm_accel.patching.registry import registry
from vllm_accel.releases import LINES
from vllm_accel.spec_decode import aux_layers, config
from vllm_accel.spec_decode.capture import targets


class AuxCapture(Patch):
    """Makes any decoder in the [support table](models.md) an Eagle3 target, and gives the draft
    one state for each id, in the draft's order: repeated ids, unsorted ids, layer 0 and the last
    boundary included.

    It works on the model that the worker has just built. By then vllm-ascend has replaced the
    class's setter, and neither has a weight been loaded nor a graph traced.
    """

    module = "vllm.model_executor.model_loader.utils"
    touches = ("initialize_model",)
    tested_on = LINES
    upstream = "https://github.com/sgl-project/sglang/pull/32334"

    def apply(self, module: ModuleType, edits: Edits) -> None:
        initialize = probes.defined_in(module, module.initialize_model)
        probes.expect_parameters(initialize, "vllm_config")
        # In place, because every loader has imported it by name.
        edits.wrap_in_place(initialize, functools.partial(_then_attach, module.get_model_cls))

    def required_by(self, speculative: Any) -> bool:
        return config.uses_aux_states(speculative) and (
            targets.is_hooked(speculative.target_model_config.architecture)
            or not aux_layers.plain(
                config.requested_ids(speculative), config.target_depth(speculative)
            )
        )


def _then_attach(
    class_of: Callable[[Any], type], initialize: Callable[..., Any], vllm_config: Any, **kwargs: Any
) -> Any:
    model = initialize(vllm_config, **kwargs)
    speculative = vllm_config.speculative_config
    if speculative is None:
        return model
    registry().confirm(speculative)  # The worker's and the model's modules are in by now.
    if not config.uses_aux_states(speculative):
        return model
    # Drafts come this way too, and so does the language model inside a multimodal target. The
    # model's own type does not tell: Grok's class builds an instance of another.
    asked = kwargs.get("model_config") or vllm_config.model_config
    if (kwargs.get("model_class") or class_of(asked)) is class_of(speculative.target_model_config):
        from vllm_accel.spec_decode.capture.interface import attach

        attach(model, vllm_config)
    return model
