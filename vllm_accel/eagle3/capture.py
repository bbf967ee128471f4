"""Makes a target return one aux state for each id, in the order asked.

A model's own capture does all that it can, since it knows how its tokens are sharded. Taps fill
the gaps, and a wrapper around the outer, uncompiled forward puts the states in order. They leave
as the result of the model call, which is all that a replayed graph keeps.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsEagle3

from vllm_accel.eagle3 import aux_layers
from vllm_accel.eagle3.aux_layers import AuxLayerError
from vllm_accel.eagle3.conventions import find_decoder
from vllm_accel.eagle3.taps import Taps
from vllm_accel.patching.probes import names_used

Setter = Callable[[tuple[int, ...]], None]


def capture(model: Any, ids: Sequence[int], own_setter: Setter | None = None) -> None:
    """From now on the model returns `(hidden_states, [a state for each id])`."""
    undo: ExitStack = vars(model).setdefault("_undo_capture", ExitStack())
    undo.close()
    if own_setter and get_pp_group().world_size > 1:
        own_setter(tuple(ids))  # Only the model and its runner can cross stages.
        return

    taps, tapped = None, set()
    if found := find_decoder(model):
        decoder, convention = found
        tapped = set(ids)
        if own_setter:
            # Hand-written loops miss the two ends. Those built on the mixin do not.
            ends = set() if isinstance(decoder, EagleModelMixin) else {0, len(decoder.layers)}
            tapped &= ends
        taps = Taps(decoder, convention, tapped, undo)

    own = tuple(sorted(set(ids) - tapped))
    if own_setter:
        own_setter(own)
    if 0 in own:
        _copy_embeddings(model, undo)
    if tapped or not aux_layers.ascending(ids):
        _return_in_order(model, tuple(ids), own, taps, undo)


def own_setter_of(model: Any) -> Setter | None:
    """The model's `set_aux_hidden_state_layers`, unless that is only ours."""
    setter = model.set_aux_hidden_state_layers
    return None if getattr(setter, "__func__", None) is capture else setter


class OffersAuxStates(SupportsEagle3):
    """A base class that gives vLLM's Eagle3 interface to a model with a known convention."""

    set_aux_hidden_state_layers = capture


def _return_in_order(
    model: Any, ids: tuple[int, ...], own: tuple[int, ...], taps: Taps | None, undo: ExitStack
) -> None:
    name = type(model).__name__
    if not getattr(model, "do_not_compile", True):
        raise AuxLayerError(
            f"{name} is compiled as a whole, so it cannot give the states of layers {ids} "
            "in that order. Use --enforce-eager."
        )
    forward = model.forward

    @functools.wraps(forward)
    def forward_with_states(*args: Any, **kwargs: Any) -> tuple[Tensor, list[Tensor]]:
        if taps:
            taps.clear()
        output = forward(*args, **kwargs)
        hidden_states, given = output if isinstance(output, tuple) else (output, [])
        if len(given) != len(own):
            raise AuxLayerError(f"{name} gave {len(given)} hidden states for layers {own}.")
        states = dict(zip(own, given, strict=True)) | (taps.states() if taps else {})
        return hidden_states, [states[each] for each in ids]

    _shadow(model, "forward", forward_with_states, undo)


def _copy_embeddings(model: Any, undo: ExitStack) -> None:
    """Where the mixin keeps the embeddings themselves, the first layer's fused norm ruins them."""
    if "clone" in names_used(EagleModelMixin._maybe_add_hidden_state):
        return
    for decoder in model.modules():
        if isinstance(decoder, EagleModelMixin):
            add_copy = _adding_a_copy(decoder._maybe_add_hidden_state)
            _shadow(decoder, "_maybe_add_hidden_state", add_copy, undo)


def _adding_a_copy(add: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def add_copy(
        states: list[Tensor], boundary: int, hidden_states: Tensor, residual: Tensor | None
    ) -> list[Tensor]:
        if boundary == 0:
            hidden_states = hidden_states.clone()
        return add(states, boundary, hidden_states, residual)

    return add_copy


def _shadow(module: Any, name: str, method: Callable[..., Any], undo: ExitStack) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, method)
