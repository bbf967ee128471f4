"""Hands hooked states to the relay that vLLM runs between pipeline stages."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from vllm.model_executor.models import interfaces
from vllm.sequence import IntermediateTensors

from vllm_accel.runtime.capture.decoder import Decoder
from vllm_accel.runtime.capture.hooks import Hooks

RUNNER_RELAYS = hasattr(interfaces, "get_eagle_decoder")


class Stage(interfaces.EagleModelMixin):
    """Answers the runner's questions in place of a decoder that does not carry its own states."""

    supports_aux_hidden_states_over_pp = True

    def __init__(self, layers: range, ids: Sequence[int], width: int) -> None:
        self.start_layer, self.end_layer = layers.start, layers.stop
        self.config = SimpleNamespace(hidden_size=width)
        self._set_aux_hidden_state_layers(tuple(ids))


def carries_own_states(model: Any) -> bool:
    if not RUNNER_RELAYS:
        return True  # Only vllm-ascend gets this far, with a relay of its own.
    holder = interfaces.get_eagle_decoder(model)
    return not isinstance(holder, Stage | None) and holder.supports_aux_hidden_states_over_pp


def hook_stage(
    model: Any, decoder: Decoder, ids: Sequence[int], undo: ExitStack
) -> Callable[[Any], Any]:
    """Returns the function that adds this stage's states to the model's output."""
    layers = decoder.local
    width = model.config.get_text_config().hidden_size
    stage = model.aux_stage = Stage(layers, ids, width)
    # The state entering a later stage is taken as it leaves the stage before.
    hooks = Hooks(decoder, {each for each in ids if max(each - 1, 0) in layers}, undo)

    def add_states(output: Any) -> Any:
        states = list(hooks.take().values())
        if isinstance(output, IntermediateTensors):
            return IntermediateTensors(output.tensors | stage.pack_local_aux_hidden_states(states))
        return output, states

    return add_states
