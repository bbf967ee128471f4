"""How to read the residual stream out of each kind of decoder layer.

A tuple's length does not tell: some layers return a residual that is already added. So a layer is
read only if the support matrix holds its convention, for the very code that it now has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vllm_accel.methods import support_matrix
from vllm_accel.patching.probes import call_fingerprint

Convention = Callable[[Any], Tensor]
"""From what a layer returns to the stream, as a new tensor: fused norms overwrite their inputs."""


def whole_stream(output: Tensor) -> Tensor:
    return output.clone()


def separate_residual(output: Sequence[Tensor]) -> Tensor:
    return output[0] + output[1]


def added_residual(output: Sequence[Tensor]) -> Tensor:
    return output[0].clone()


def blended_residual(output: Sequence[Tensor]) -> Tensor:
    """Solar's loop mixes earlier states into this, so hooks read the next layer's input instead."""
    return separate_residual(output)


CONVENTIONS: dict[str, Convention] = {
    "whole": whole_stream,
    "separate": separate_residual,
    "added": added_residual,
    "blended": blended_residual,
}

# Layers whose forward a vendor replaces. The support matrix is taken on the host, and misses them.
REPLACED = {"vllm.model_executor.models.step3p5.Step3p5DecoderLayer@76d46a901c81": "whole"}


def convention_of(layer_class: type) -> Convention | None:
    return CONVENTIONS.get(established().get(identity(layer_class), ""))


def identity(layer_class: type) -> str:
    """The class's full name, and a digest of the code that decides what it returns."""
    return f"{layer_class.__module__}.{layer_class.__name__}@{_digest(layer_class)}"


@functools.cache
def established() -> dict[str, str]:
    """From all lines together, since a release between two of them has the layers of either."""
    return REPLACED | {
        layer: convention
        for release in support_matrix.releases().values()
        for record in release.architectures.values()
        for layer, convention in record.layers.items()
    }


def _digest(layer_class: type) -> str:
    """Not cached: a vendor may replace a method at any time."""
    try:
        return call_fingerprint(layer_class)
    except (OSError, TypeError, SyntaxError, AssertionError):  # It has no source of its own.
        return "unknown"
