"""Hooks that record the residual stream at a decoder's boundaries.

They run inside the compiled decoder. Each appends to a list on the layer that it hooks, because
a graph loaded from the compile cache finds that list again by its path from the decoder.
"""

import inspect
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from vllm_accel.eagle3.aux_layers import AuxLayerError
from vllm_accel.eagle3.conventions import convention_of
from vllm_accel.eagle3.decoder import Decoder


class Taps:
    """Install before the decoder's first call: vLLM traces it once, and ignores later changes."""

    def __init__(self, decoder: Decoder, ids: Collection[int], undo: ExitStack) -> None:
        self._ids = sorted(ids)
        self._layers: list[Any] = []
        for boundary in self._ids:
            layer: Any = decoder.layers[max(boundary - 1, 0)]
            undo.callback((_tap_output(layer) if boundary else _tap_input(layer)).remove)
            if layer not in self._layers:
                layer.tapped_states = []
                self._layers.append(layer)

    def take(self) -> dict[int, Tensor]:
        """What the last call recorded, by id. Nothing is kept, so the memory can be used again."""
        recorded = [state for layer in self._layers for state in layer.tapped_states]
        for layer in self._layers:
            layer.tapped_states.clear()
        if len(recorded) != len(self._ids):
            raise AuxLayerError(
                f"The target's layers {self._ids} did not each run once, so their hidden states "
                "are not defined. Use another speculative method."
            )
        return dict(zip(self._ids, recorded, strict=True))


def _tap_output(layer: Any) -> Any:
    convention = convention_of(type(layer))
    assert convention is not None
    return layer.register_forward_hook(
        lambda layer, _, output: layer.tapped_states.append(convention(output))
    )


def _tap_input(first_layer: Any) -> Any:
    names = list(inspect.signature(first_layer.forward).parameters)
    name = "hidden_states" if "hidden_states" in names else names[0]
    place = names.index(name)

    def record(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        layer.tapped_states.append((args[place] if place < len(args) else kwargs[name]).clone())

    return first_layer.register_forward_pre_hook(record, with_kwargs=True)
