"""Finds which convention each kind of layer follows, by trying them all on what it returned."""

from collections import defaultdict
from contextlib import ExitStack

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support_matrix import reference

# Layers from transformers have a batch dimension. Those in `vllm.models` are written for one
# vendor, and may leave an all-reduce to the next layer, which one process would never show.
# Nemotron-H's serve every vendor, and each reduces its own output.
READABLE = ("vllm.model_executor.models.", "vllm.models.nemotron_h.common.")


def forget_the_matrix():
    """Lets any target start. Its states are wrong until `believe` is called."""
    from vllm_accel.methods import support_matrix

    class AnyLayer:
        def get(self, layer):
            return "added" if layer.startswith(READABLE) else None

    support_matrix.neighbours = list
    believe(AnyLayer())


def believe(layers):
    from vllm_accel.runtime.capture import conventions

    conventions.established = lambda: layers


def conventions_of(model, decoder, prefill, states):
    """The one convention that is right for each kind of layer, where there is one.

    `prefill` runs a prompt and returns the model's output. `states` are transformers' or None.
    """
    from vllm_accel.runtime.capture.conventions import identity

    if decoder is None or not all(type(x).__module__.startswith(READABLE) for x in decoder.layers):
        return {}
    output, given, returned = _watch(decoder.layers, prefill)
    assert output.isfinite().all(), "the tiny checkpoint lacks a weight"
    if any(len(calls) != 1 for calls in returned):
        return {}

    readings = [_readings(calls[0], tokens=len(output)) for calls in returned]
    fitting = {}
    if states and any(reference.close(state, states[-1]) for state in readings[-1].values()):
        for layer, found, expected in zip(decoder.layers, readings, states[1:], strict=True):
            right = {name for name in found if reference.close(found[name], expected)}
            fitting[type(layer)] = fitting.get(type(layer), right) & right
    else:
        fitting[type(decoder.layers[-1])] = {
            name for name, state in readings[-1].items() if reference.leads_to(state, output, model)
        }
    print("The conventions that fit:", fitting)
    if not all(map(_is_handed_on, returned, given[1:])):
        fitting = {kind: {"blended"} for kind, names in fitting.items() if names == {"separate"}}
    return {identity(kind): names.pop() for kind, names in fitting.items() if len(names) == 1}


def cloned(output):
    return tree_map_only(torch.Tensor, torch.clone, output)


def _watch(layers, prefill):
    """The model's output, each layer's arguments, and what it returned from each call."""
    given, returned = defaultdict(list), defaultdict(list)

    def before(layer, *inputs):
        given[layer] += tree_leaves(cloned(inputs))

    def after(layer, _inputs, output):
        returned[layer].append(cloned(output))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        output = prefill()
    return output, [given[layer] for layer in layers], [returned[layer] for layer in layers]


def _is_handed_on(calls, arguments_of_next):
    state = _first_tensor(calls[0])
    return any(torch.is_tensor(each) and torch.equal(each, state) for each in arguments_of_next)


def _first_tensor(output):
    return (output if isinstance(output, torch.Tensor) else output[0]).clone()


def _readings(output, tokens):
    """What each convention that fits its form makes of a layer's output."""
    from vllm_accel.runtime.capture.conventions import read_stream

    if isinstance(output, torch.Tensor):
        names = ["whole"]
    else:
        alike = isinstance(output[1], torch.Tensor) and output[1].shape == output[0].shape
        names = ["added", "separate"] if alike else ["added"]
    readings = {name: read_stream(name, output) for name in names}
    return {name: x for name, x in readings.items() if x.shape[:-1] == (tokens,)}
