import inspect
from types import ModuleType
from typing import Any

from vllm_accel import methods
from vllm_accel.patching import Consequence, Fix, Original, Span, Speculation, wraps


class QuarkExcludedExperts(Fix):
    """Loads the experts that Quark has left unquantised, as in the MTP head of an MXFP4 model.
    Quark lists each expert, and vLLM looks only for the name of all of a layer's experts. Where
    it finds that name, it gives them the method of a linear layer.
    """

    module = "vllm.model_executor.layers.quantization.quark.quark"
    upstream = "https://github.com/vllm-project/vllm/pull/46757"
    releases = Span(fixed="0.26")
    without = Consequence.CRASH

    def needed(self, module: ModuleType) -> bool:
        return "check_children" not in inspect.signature(module.should_ignore_layer).parameters

    def required_by(self, speculation: Speculation) -> bool:
        target = speculation.target
        has_head = methods.used_by(speculation) is methods.MTP
        return has_head and target.quantization == "quark" and target.experts > 0

    @wraps("QuarkConfig.get_quant_method", "layer", "prefix")
    def or_unquantised(self, get: Original, config: Any, layer: Any, prefix: str) -> Any:
        """A layer of experts that gets no method takes vLLM's unquantised one."""
        from vllm.model_executor.layers.quantization.quark.utils import should_ignore_layer

        excluded = config.quant_config.get("exclude") or ()
        if hasattr(layer, "moe_config") and (
            should_ignore_layer(prefix, excluded)
            or any(name.startswith(f"{prefix}.") for name in excluded)
        ):
            return None
        return get(config, layer, prefix)
