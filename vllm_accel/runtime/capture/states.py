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
from vllm_accel.runtime.capture.hooks import Hooks


def own_capture(model: Any) -> Setter | None:
    """Return the setter of the model's own capture, or None where hooks do all the work.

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
        # DeepSeek-V3.2's loop for ROCm takes one rank's share for the whole.
        return declared if decoder.capturing_loop and not decoder.hands_on_partial_sums else None
    if setter := declared or inner_setter(model, decoder):
        return setter
    raise AuxLayerError(
        f"{type(model).__name__} cannot give aux hidden states: {_obstacle(decoder)}. "
        "Use another speculative method."
    )


def capture(model: Any, ids: Sequence[int]) -> None:
    """Make the model return `(hidden_states, [a state for each id])`."""
    vars(model).get("_undo_capture", ExitStack()).close()
    with ExitStack() as undo:  # After an error, no hook is left behind.
        _install(model, ids, undo)
        model._undo_capture = undo.pop_all()


def _install(model: Any, ids: Sequence[int], undo: ExitStack) -> None:
    decoder, own_setter = find_decoder(model), own_capture(model)
    if get_pp_group().world_size > 1:
        if own_setter:
            own_setter(tuple(ids))
        else:
            assert decoder is not None
            stage = pipeline.Stage(decoder.local, ids, model.config.get_text_config())
            hooks = Hooks(decoder.layers, stage.local_ids, undo)
            _wrap_forward(model, hooks, stage.add_states, undo)
            model.aux_stage = stage  # Last, since it tells the runner that states will come.
        return

    hooked = set(ids) & _missed_by_own_capture(decoder) if own_setter else set(ids)
    own = tuple(sorted(set(ids) - hooked))
    if hooked or not aux_layers.ascending(ids):
        hooks = Hooks(decoder.layers if decoder else [], hooked, undo)
        in_order = functools.partial(_in_order, type(model).__name__, tuple(ids), own)
        _wrap_forward(model, hooks, in_order, undo)
    if own_setter:
        own_setter(own)  # Last, since the Transformers backend's cannot be undone.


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
    """Return the boundaries at which a model's own capture gives no state, or a wrong one."""
    if decoder and isinstance(decoder.module, EagleModelMixin):
        # Unless the mixin copies the embeddings, the first layer's fused norm overwrites them.
        return set() if "clone" in names_used(EagleModelMixin._maybe_add_hidden_state) else {0}
    if decoder is None or decoder.unreadable:
        return set()
    # A hand-written loop misses both ends, but one that shards tokens gathers the last state.
    return {0} if decoder.shards_tokens else {0, len(decoder.layers)}


def _in_order(
    name: str, ids: tuple[int, ...], own: tuple[int, ...], output: Any, hooked: dict[int, Tensor]
) -> tuple[Tensor, list[Tensor]]:
    hidden_states, own_states = output if isinstance(output, tuple) else (output, [])
    if len(own_states) != len(own):
        raise AuxLayerError(f"{name} gave {len(own_states)} hidden states for layers {own}.")
    states = dict(zip(own, own_states, strict=True)) | hooked
    return hidden_states, [states[boundary] for boundary in ids]


def _wrap_forward(model: Any, hooks: Hooks, finish: Callable[..., Any], undo: ExitStack) -> None:
    if not getattr(model, "do_not_compile", True):
        raise AuxLayerError(
            f"{type(model).__name__} is compiled as a whole, so these hidden states cannot "
            "leave it. Use --enforce-eager."
        )
    forward = model.forward

    @functools.wraps(forward)
    def forward_with_states(*args: Any, **kwargs: Any) -> Any:
        hooks.clear()  # The last call may have been cut short.
        return finish(forward(*args, **kwargs), hooks.take())

    undo.callback(setattr, model, "forward", forward)
    model.forward = forward_with_states
