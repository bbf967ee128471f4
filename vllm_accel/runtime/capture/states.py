"""Makes a target return one aux state for each id, in the order asked.

A model's own capture does all that it can, since it knows how its tokens are sharded. Hooks do the
rest, and a wrapper around the outer, uncompiled forward puts the states in order. They leave as
the result of the model call, which is all that a replayed graph keeps.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsEagle3

from vllm_accel.methods import aux_layers
from vllm_accel.methods.aux_layers import AuxLayerError
from vllm_accel.patching.probes import names_used
from vllm_accel.runtime.capture import pipeline
from vllm_accel.runtime.capture.decoder import (
    Decoder,
    Setter,
    declared_setter,
    find_decoder,
    inner_setter,
)
from vllm_accel.runtime.capture.hooks import Hooks, forget


def own_capture(model: Any) -> Setter | None:
    """What switches on the model's own capture, or None where hooks do all the work.

    Raises AuxLayerError if neither can be vouched for.
    """
    decoder, declared = find_decoder(model), declared_setter(model)
    can_hook = decoder is not None and not decoder.unreadable and not decoder.shards_tokens
    if get_pp_group().world_size > 1:
        if declared and pipeline.carries_own_states(model):
            return declared
        if can_hook and pipeline.RUNNER_RELAYS:
            return None
        raise AuxLayerError(
            f"{type(model).__name__} cannot pass aux hidden states between pipeline stages here. "
            "Use --pipeline-parallel-size 1."
        )
    if decoder and can_hook:
        return declared if decoder.capturing_loop else None
    if setter := declared or inner_setter(model, decoder):
        return setter
    raise AuxLayerError(
        f"{type(model).__name__} cannot give aux hidden states: {_obstacle(decoder)}. "
        "Use another speculative method."
    )


def capture(model: Any, ids: Sequence[int]) -> None:
    """From now on the model returns `(hidden_states, [a state for each id])`."""
    undo: ExitStack = vars(model).setdefault("_undo_capture", ExitStack())
    undo.close()
    decoder, own_setter = find_decoder(model), own_capture(model)
    if get_pp_group().world_size > 1:
        if own_setter:
            own_setter(tuple(ids))
        else:
            assert decoder is not None
            _wrap_forward(model, pipeline.hook_stage(model, decoder, ids, undo), undo)
        return

    hooked = set(ids) & _missed_by_own_capture(decoder) if own_setter else set(ids)
    own = tuple(sorted(set(ids) - hooked))
    if own_setter:
        own_setter(own)
    if 0 in own:
        _copy_embeddings(model, undo)
    if hooked or not aux_layers.ascending(ids):
        hooks = Hooks(decoder, hooked, undo) if decoder and hooked else None
        in_order = functools.partial(_in_order, type(model).__name__, tuple(ids), own, hooks)
        _wrap_forward(model, in_order, undo)


class OffersAuxStates(SupportsEagle3):
    """A base class that gives vLLM's Eagle3 interface to a model with a known convention."""

    set_aux_hidden_state_layers = capture


def _obstacle(decoder: Decoder | None) -> str:
    if decoder is None:
        return "it has no single list of decoder layers"
    if decoder.unreadable:
        return f"what {' and '.join(decoder.unreadable)} returns is not verified in this release"
    return "its layers are sequence-parallel, and do not gather them"


def _missed_by_own_capture(decoder: Decoder | None) -> set[int]:
    """Hand-written loops miss the two ends. Those built on the mixin do not."""
    if decoder is None or decoder.unreadable or isinstance(decoder.module, EagleModelMixin):
        return set()
    # The releases that shard tokens between layers gather the last state themselves.
    return {0} if decoder.shards_tokens else {0, len(decoder.layers)}


def _in_order(
    name: str, ids: tuple[int, ...], own: tuple[int, ...], hooks: Hooks | None, output: Any
) -> tuple[Tensor, list[Tensor]]:
    hidden_states, given = output if isinstance(output, tuple) else (output, [])
    if len(given) != len(own):
        raise AuxLayerError(f"{name} gave {len(given)} hidden states for layers {own}.")
    states = dict(zip(own, given, strict=True)) | (hooks.take() if hooks else {})
    return hidden_states, [states[each] for each in ids]


def _wrap_forward(model: Any, finish: Callable[[Any], Any], undo: ExitStack) -> None:
    if not getattr(model, "do_not_compile", True):
        raise AuxLayerError(
            f"{type(model).__name__} is compiled as a whole, so these hidden states cannot "
            "leave it. Use --enforce-eager."
        )
    forward = model.forward

    @functools.wraps(forward)
    def forward_with_states(*args: Any, **kwargs: Any) -> Any:
        try:
            return finish(forward(*args, **kwargs))
        except Exception:
            forget(model)
            raise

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
