"""How to read the residual stream out of each kind of decoder layer.

A tuple's length does not tell: some layers return a residual that is already added. So a layer
class is listed here only once its states have been compared with transformers'.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

Convention = Callable[[Any], Tensor]
"""From what a layer returns to the stream, as a new tensor: fused norms overwrite their inputs."""


def separate_residual(output: Sequence[Tensor]) -> Tensor:
    return output[0] + output[1]


# By full name, since transformers has classes with the same short names and other conventions.
CONVENTIONS: dict[str, Convention] = {
    "vllm.model_executor.models.deepseek_v2.DeepseekV2DecoderLayer": separate_residual,
    "vllm.model_executor.models.minimax_m2.MiniMaxM2DecoderLayer": separate_residual,
}


def find_decoder(model: nn.Module) -> tuple[Any, Convention] | None:
    """The module whose `layers` we know how to read, wherever a wrapper keeps it."""
    for module in model.modules():
        layers = getattr(module, "layers", None)
        if isinstance(layers, nn.ModuleList) and len(layers) > 0:
            kind = type(layers[0])
            if convention := CONVENTIONS.get(f"{kind.__module__}.{kind.__qualname__}"):
                return module, convention
    return None
