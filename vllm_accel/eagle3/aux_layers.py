"""Decides which aux layers a draft gets.

An id names a boundary: k is the residual stream entering layer k. So 0 is the embeddings, and the
target's depth is what leaves its last layer, before the final norm.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from vllm_accel import settings


class AuxLayerError(ValueError):
    """The target cannot give the states that are asked for."""


@dataclass(frozen=True)
class AuxLayers:
    ids: tuple[int, ...]
    warning: str | None = None


def default_ids(depth: int) -> tuple[int, ...]:
    """What vLLM and the trainers use for a draft that names no layers."""
    return (2, depth // 2, depth - 3)


def ascending(ids: Sequence[int]) -> bool:
    """Whether the draft's order is the one in which a model meets these layers, each once."""
    return all(earlier < later for earlier, later in pairwise(ids))


def plain(ids: Sequence[int], depth: int) -> bool:
    """Whether every model's own capture gets these ids right."""
    return all(each in range(1, depth) for each in ids) and ascending(ids)


def fit(ids: Sequence[int], depth: int, shrunk: Callable[[], bool]) -> AuxLayers:
    """The draft's ids, moved into range only if the target was `shrunk` on purpose."""
    if _in_range(ids, depth):
        return AuxLayers(tuple(int(each) for each in ids))
    problem = f"The draft asks for hidden states from {_mismatch(ids, depth)}"
    fitting = _spread(len(ids), depth)
    if not shrunk():
        raise AuxLayerError(
            f"{problem} It was probably trained for another model. "
            f"To choose layers yourself, set {_assignment(fitting)}."
        )
    return AuxLayers(
        fitting,
        f"{problem} The target has dummy weights or was cut short, so the draft gets "
        f"{_layers(fitting)} instead. Expect few of its tokens to be accepted.",
    )


def override(ids: Sequence[int], depth: int, count: int) -> AuxLayers:
    """The user's ids, for a draft that takes `count` states."""
    name, example = settings.AUX_LAYERS.name, _assignment(_spread(count, depth))
    if len(ids) != count:
        raise AuxLayerError(
            f"{name} names {_layers(ids)}, but the draft takes {count} hidden states. "
            f"Name that many, such as {example}."
        )
    if not _in_range(ids, depth):
        raise AuxLayerError(
            f"{name} names {_mismatch(ids, depth)} Use ids from 0 to {depth}, such as {example}."
        )
    return AuxLayers(tuple(ids))


def _in_range(ids: Sequence[int], depth: int) -> bool:
    return all(each in range(depth + 1) for each in ids)


def _spread(count: int, depth: int) -> tuple[int, ...]:
    default = default_ids(depth)
    if count == len(default) and plain(default, depth):
        return default
    return tuple(depth * place // (count + 1) for place in range(1, count + 1))


def _mismatch(ids: Sequence[int], depth: int) -> str:
    return f"{_layers(ids)}, but the target has {depth} layer{'s' if depth != 1 else ''}."


def _layers(ids: Sequence[int]) -> str:
    *others, last = map(repr, ids)
    return f"layers {', '.join(others)} and {last}" if others else f"layer {last}"


def _assignment(ids: Sequence[int]) -> str:
    return f"{settings.AUX_LAYERS.name}={','.join(map(str, ids))}"
