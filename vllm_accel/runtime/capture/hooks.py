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
from vllm_accel.runtime.capture.conventions import convention_of, read_stream
from vllm_accel.settings import AUX_LAYERS


class Hooks:
    """Install before the decoder's first call: vLLM traces it once, and ignores later changes."""

    def __init__(self, layers: Any, ids: Collection[int], undo: ExitStack) -> None:
        self._ids = sorted(ids)
        self._layers: list[Any] = []
        if self._ids and self._ids[-1] > len(layers):  # Its config counts them otherwise.
            raise AuxLayerError(
                f"The draft asks for hidden states from layer {self._ids[-1]}, but the target was "
                f"built with {len(layers)} layers. Choose others with {AUX_LAYERS.name}."
            )
        for boundary in self._ids:
            layer, hook = _hook(layers, boundary)
            undo.callback(hook.remove)
            if layer not in self._layers:
                layer.hooked_states = []
                self._layers.append(layer)

    def take(self) -> dict[int, Tensor]:
        """Return what the last call recorded, by id, and keep none of it."""
        recorded = [state for layer in self._layers for state in layer.hooked_states]
        self.clear()
        if len(recorded) != len(self._ids):
            raise AuxLayerError(
                f"The target's layers {self._ids} did not each run once, so their hidden states "
                "are not defined. Use another speculative method."
            )
        return dict(zip(self._ids, recorded, strict=True))

    def clear(self) -> None:
        for layer in self._layers:
            layer.hooked_states.clear()


def _hook(layers: Any, boundary: int) -> tuple[Any, Any]:
    """Return the layer that records this boundary, and its hook."""
    convention = convention_of(type(layers[boundary - 1])) if boundary else "whole"
    if boundary and getattr(layers[boundary - 1], "mlp_output_is_partial", False):
        convention = "partial"  # Qwen3.5's layers for ROCm, with AITER's all-reduce
    assert convention is not None
    if boundary and (convention != "blended" or boundary == len(layers)):
        return layers[boundary - 1], layers[boundary - 1].register_forward_hook(
            lambda layer, _, output: layer.hooked_states.append(read_stream(convention, output))
        )
    names = list(inspect.signature(layers[boundary].forward).parameters)
    stream = "hidden_states" if "hidden_states" in names else names[0]

    def record_input(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        inputs = {"residual": None, **dict(zip(names, args, strict=False)), **kwargs}
        layer.hooked_states.append(read_stream(convention, (inputs[stream], inputs["residual"])))

    hook = layers[boundary].register_forward_pre_hook(record_input, with_kwargs=True)
    return layers[boundary], hook
