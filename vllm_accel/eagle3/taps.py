"""Hooks that record the residual stream at a decoder's boundaries.

They run inside the compiled decoder. Each appends to a list on the module that it hooks, because
a graph loaded from the compile cache finds that list again by its path from the decoder.
"""

import inspect
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from vllm_accel.eagle3.conventions import Convention


class Taps:
    """Install before the decoder's first call: vLLM traces it once, and ignores later changes."""

    def __init__(
        self, decoder: Any, convention: Convention, ids: Collection[int], undo: ExitStack
    ) -> None:
        self._ids = sorted(ids)
        self._modules: list[Any] = []
        for boundary in self._ids:
            if boundary == 0:
                module = decoder.layers[0]
                hook = _tap_embeddings(module)
            elif boundary == len(decoder.layers):
                # Under sequence parallelism the last layer returns only this rank's tokens.
                module = decoder.norm
                hook = module.register_forward_pre_hook(
                    lambda norm, args: norm.tapped_states.append(convention(args))
                )
            else:
                module = decoder.layers[boundary - 1]
                hook = module.register_forward_hook(
                    lambda layer, _, output: layer.tapped_states.append(convention(output))
                )
            undo.callback(hook.remove)
            if module not in self._modules:
                module.tapped_states = []
                self._modules.append(module)

    def clear(self) -> None:
        for module in self._modules:
            module.tapped_states.clear()

    def states(self) -> dict[int, Tensor]:
        """What the call since `clear` recorded, by id."""
        recorded = [state for module in self._modules for state in module.tapped_states]
        return dict(zip(self._ids, recorded, strict=True))


def _tap_embeddings(first_layer: Any) -> Any:
    place = list(inspect.signature(first_layer.forward).parameters).index("hidden_states")

    def record(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        embeddings = args[place] if place < len(args) else kwargs["hidden_states"]
        layer.tapped_states.append(embeddings.clone())

    return first_layer.register_forward_pre_hook(record, with_kwargs=True)
