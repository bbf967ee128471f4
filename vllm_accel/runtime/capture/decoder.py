"""Finds the text decoder in a model that has been built, and says who can capture its states."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.model_executor.models.interfaces import EagleModelMixin, SupportsEagle3
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_accel.patching.probes import names_used
from vllm_accel.runtime.capture.conventions import convention_of

Setter = Callable[[tuple[int, ...]], None]

_NAMES_OF_LAYERS = ("layers", "h", "blocks")


@dataclass(frozen=True)
class Decoder:
    """The module that loops over the layers."""

    module: Any
    layers: nn.ModuleList

    @property
    def local(self) -> range:
        """The layers of this pipeline stage."""
        here = [at for at, layer in enumerate(self.layers) if not isinstance(layer, PPMissingLayer)]
        return range(here[0], here[-1] + 1) if here else range(0)

    @property
    def unreadable(self) -> list[str]:
        """The kinds of layer whose convention is not established."""
        kinds = {type(self.layers[at]) for at in self.local}
        return sorted(kind.__name__ for kind in kinds if convention_of(kind) is None)

    @property
    def shards_tokens(self) -> bool:
        """Whether layers may hand each other only this rank's tokens."""
        shares = ("use_sequence_parallel_moe", "use_attn_reduce_scatter_for_moe")
        return any(getattr(layer, name, False) for layer in self.layers for name in shares)

    @property
    def hands_on_partial_sums(self) -> bool:
        return any(convention_of(type(self.layers[at])) == "partial" for at in self.local)

    @property
    def capturing_loop(self) -> Callable[..., Any] | None:
        """The forward that captures aux states. MiMo inherits one, and overrides it."""
        for base in type(self.module).__mro__:
            if forward := vars(base).get("forward"):
                names = names_used(forward)
                # vllm-ascend's loops capture through helpers of their own.
                if "_maybe_add_hidden_state" in names or any("aux_hidden" in x for x in names):
                    return forward
                if "super" not in names:
                    break
        return None


def language_model_of(model: Any) -> Any:
    """Return the module in which vLLM's drafters look for the target's embeddings and head."""
    try:
        return model.get_language_model() if hasattr(model, "get_language_model") else model
    except NotImplementedError:
        return model


def find_decoder(model: Any) -> Decoder | None:
    for module in language_model_of(model).modules():
        for name, child in module.named_children():
            if name in _NAMES_OF_LAYERS and isinstance(child, nn.ModuleList) and len(child) > 0:
                return Decoder(module, child)
    return None


def declared_setter(model: Any) -> Setter | None:
    """Return the `set_aux_hidden_state_layers` that vLLM or a vendor wrote, if it can work."""
    setter = getattr(type(model), "set_aux_hidden_state_layers", None)
    if setter is None or setter.__module__.startswith("vllm_accel."):
        return None
    if setter is SupportsEagle3.set_aux_hidden_state_layers:
        # This one asserts that the decoder has the mixin. Wrappers inherit it regardless.
        inner = language_model_of(model)
        inner = getattr(model, "language_model", model) if inner is model else inner
        holders = (inner, getattr(inner, "model", None))
        if not any(isinstance(holder, EagleModelMixin) for holder in holders):
            return None
    return functools.partial(setter, model)


def inner_setter(model: Any, decoder: Decoder | None) -> Setter | None:
    """Reach a capture that upstream wrote for these very layers, but the model does not expose."""
    if setter := declared_setter(language_model_of(model)):
        return setter
    if decoder is None or (loop := decoder.capturing_loop) is None:
        return None
    if not hasattr(decoder.module, "aux_hidden_state_layers"):
        return None
    if any(decoder.layers[at].forward.__module__ != loop.__module__ for at in decoder.local):
        return None
    return functools.partial(setattr, decoder.module, "aux_hidden_state_layers")
