"""Hooks that record the residual stream at a decoder's boundaries.

They run inside the compiled decoder. Each appends to a list on the layer that it hooks, because
a graph loaded from the compile cache finds that list again by its path from the decoder.
"""

import inspect
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from vllm_accel.methods.aux_layers import AuxLayerError
from vllm_accel.runtime.capture.conventions import (
    Convention,
    blended_residual,
    convention_of,
    separate_residual,
    whole_stream,
)
from vllm_accel.runtime.capture.decoder import Decoder
from vllm_accel.settings import AUX_LAYERS


class Hooks:
    """Install before the decoder's first call: vLLM traces it once, and ignores later changes."""

    def __init__(self, decoder: Decoder, ids: Collection[int], undo: ExitStack) -> None:
        self._ids = sorted(ids)
        self._layers: list[Any] = []
        if self._ids and self._ids[-1] > len(decoder.layers):  # Its config counts them otherwise.
            raise AuxLayerError(
                f"The draft asks for hidden states from layer {self._ids[-1]}, but the target was "
                f"built with {len(decoder.layers)} layers. Choose others with {AUX_LAYERS.name}."
            )
        for boundary in self._ids:
            layer, hook = _hook(decoder.layers, boundary)
            undo.callback(hook.remove)
            if layer not in self._layers:
                layer.hooked_states = []
                self._layers.append(layer)

    def take(self) -> dict[int, Tensor]:
        """What the last call recorded, by id. Nothing is kept, so the memory can be used again."""
        recorded = [state for layer in self._layers for state in layer.hooked_states]
        for layer in self._layers:
            layer.hooked_states.clear()
        if len(recorded) != len(self._ids):
            raise AuxLayerError(
                f"The target's layers {self._ids} did not each run once, so their hidden states "
                "are not defined. Use another speculative method."
            )
        return dict(zip(self._ids, recorded, strict=True))


def forget(model: Any) -> None:
    """Drop what a call that was cut short has recorded, so that the model can be called again."""
    for module in model.modules():
        vars(module).get("hooked_states", []).clear()


def _hook(layers: Any, boundary: int) -> tuple[Any, Any]:
    """The layer that records this boundary, and its hook."""
    if boundary == 0:
        return layers[0], _hook_input(layers[0], whole_stream)
    convention = convention_of(type(layers[boundary - 1]))
    assert convention is not None
    if convention is blended_residual and boundary < len(layers):
        return layers[boundary], _hook_input(layers[boundary], separate_residual)
    return layers[boundary - 1], layers[boundary - 1].register_forward_hook(
        lambda layer, _, output: layer.hooked_states.append(convention(output))
    )


def _hook_input(layer: Any, convention: Convention) -> Any:
    names = list(inspect.signature(layer.forward).parameters)
    stream = "hidden_states" if "hidden_states" in names else names[0]
    alone = convention is whole_stream

    def record(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        parts = given[stream] if alone else (given[stream], given["residual"])
        layer.hooked_states.append(convention(parts))

    return layer.register_forward_pre_hook(record, with_kwargs=True)
