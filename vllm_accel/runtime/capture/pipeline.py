"""Hands hooked states to the relay that vLLM runs between pipeline stages."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.models import interfaces
from vllm.sequence import IntermediateTensors

RUNNER_RELAYS = hasattr(interfaces, "get_eagle_decoder")


class Stage(interfaces.EagleModelMixin):
    """Answers the runner's questions in place of a decoder that does not carry its own states."""

    supports_aux_hidden_states_over_pp = True

    def __init__(self, layers: range, ids: Sequence[int], config: Any) -> None:
        self.start_layer, self.end_layer, self.config = layers.start, layers.stop, config
        self._set_aux_hidden_state_layers(tuple(ids))
        # The state entering a later stage is taken as it leaves the stage before.
        self.local_ids = {boundary for boundary in ids if max(boundary - 1, 0) in layers}

    def add_states(self, output: Any, hooked: dict[int, Tensor]) -> Any:
        states = list(hooked.values())
        if isinstance(output, IntermediateTensors):
            return IntermediateTensors(output.tensors | self.pack_local_aux_hidden_states(states))
        return output, states


def carries_own_states(model: Any) -> bool:
    if not RUNNER_RELAYS:
        return True  # Only vllm-ascend gets this far, with a relay of its own.
    holder = interfaces.get_eagle_decoder(model)
    return not isinstance(holder, Stage | None) and holder.supports_aux_hidden_states_over_pp
