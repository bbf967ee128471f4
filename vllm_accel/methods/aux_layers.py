"""Decides which aux layers a draft gets.

An id names a boundary: k is the residual stream entering layer k. So 0 is the embeddings, and the
target's depth is what leaves its last layer, before the final norm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import pairwise

from vllm_accel import settings
from vllm_accel.findings import Refused


class AuxLayerError(Refused):
    """The target cannot give the states that are asked for."""


class Origin(Enum):
    DECLARED = "declared"
    NESTED_INPUT = "nested-input"
    NESTED_OUTPUT = "nested-output"
    DEFAULT = "default"
    SPREAD = "spread"
    OVERRIDE = "override"
    MAPPED = "mapped"


@dataclass(frozen=True)
class AuxLayers:
    ids: tuple[int, ...]
    warning: str | None = None
    origin: Origin = Origin.DECLARED
    reason: str = "from the draft's config"
    """Where the ids come from. It is shown in brackets after them."""
    guessed: bool = False
    left_to_vllm: bool = False
    """Whether the draft's config stays as it is, since vLLM arrives at these ids by itself."""


@dataclass(frozen=True)
class Claims:
    """The ids in a draft's config. Either may be empty."""

    ids: tuple[int, ...] = ()
    """From the top level, where they mean inputs."""
    nested: tuple[int, ...] = ()
    """From `eagle_config`, where some trainers mean inputs and others outputs."""


def interpret(claims: Claims, depth: int) -> AuxLayers:
    """Return the layer inputs that the draft most likely wants, in range or not."""
    if claims.ids:
        return AuxLayers(claims.ids)
    if not claims.nested:
        reason = "the trainers' default, since the draft's config names no layers"
        return AuxLayers(default_ids(depth), None, Origin.DEFAULT, reason, guessed=True)
    nested, as_inputs = claims.nested, _outputs_as_inputs(claims.nested)
    # Some trainers name layers' inputs there, and others their outputs. The last boundary is no
    # layer's output, and the usual three layers are known in both forms. Otherwise we guess: only
    # a list of outputs tends to begin with 1.
    guessed = depth not in nested and default_ids(depth) not in (nested, as_inputs)
    outputs = nested[0] == 1 if guessed else as_inputs == default_ids(depth)
    reason = "from the draft's eagle_config"
    if outputs or guessed:
        reason += f", reading {name_layers(nested)} as {'outputs' if outputs else 'inputs'}"
    origin = Origin.NESTED_OUTPUT if outputs else Origin.NESTED_INPUT
    return AuxLayers(as_inputs if outputs else nested, None, origin, reason, guessed)


def choose(
    claims: Claims, depth: int, count: int, chosen: Sequence[int] | None, shrunk: bool
) -> AuxLayers:
    """Choose the layers for a draft that takes `count` states, with the user's `chosen` first."""
    if not depth:  # vLLM's answer for a config that names its layer count in some other way
        named = f"from {settings.AUX_LAYERS.name}"
        return (
            AuxLayers(tuple(chosen), None, Origin.OVERRIDE, named)
            if chosen
            else interpret(claims, 0)
        )
    if chosen:
        return override(chosen, depth, count)
    if claims.ids and claims.nested:
        _expect_agreement(claims)
    wanted = interpret(claims, depth)
    fitted = fit(wanted.ids, depth, shrunk)
    return fitted if fitted.warning else replace(wanted, ids=fitted.ids)


def default_ids(depth: int) -> tuple[int, ...]:
    """Return what vLLM and the trainers use for a draft that names no layers."""
    return (2, depth // 2, depth - 3)


def spread(count: int, depth: int) -> tuple[int, ...]:
    """Return a default for any number of states."""
    default = default_ids(depth)
    if count == len(default) and plain(default, depth):
        return default
    return tuple(depth * place // (count + 1) for place in range(1, count + 1))


def ascending(ids: Sequence[int]) -> bool:
    """Tell whether the draft's order is the one in which a model meets these layers, each once."""
    return all(earlier < later for earlier, later in pairwise(ids))


def plain(ids: Sequence[int], depth: int) -> bool:
    """Tell whether every model's own capture gets these ids right."""
    return all(layer in range(1, depth) for layer in ids) and ascending(ids)


def fit(ids: Sequence[int], depth: int, shrunk: bool) -> AuxLayers:
    """Return the draft's ids, moved into range only if the target was `shrunk` on purpose."""
    if in_range(ids, depth):
        return AuxLayers(tuple(int(layer) for layer in ids))
    problem = f"The draft asks for hidden states from {_mismatch(ids, depth)}"
    fitting = spread(len(ids), depth)
    if not shrunk:
        raise AuxLayerError(
            f"{problem} It was probably trained for another model. "
            f"To choose layers yourself, set {_assignment(fitting)}."
        )
    return AuxLayers(
        fitting,
        f"{problem} The target has dummy weights or was cut short, so the draft gets "
        f"{name_layers(fitting)} instead. Expect few of its tokens to be accepted.",
        Origin.MAPPED,
        "spread over the target, which lacks the layers that the draft asks for",
        guessed=True,
    )


def override(ids: Sequence[int], depth: int, count: int) -> AuxLayers:
    """Check the user's ids for a draft that takes `count` states."""
    name, example = settings.AUX_LAYERS.name, _assignment(spread(count, depth))
    if len(ids) != count:
        raise AuxLayerError(
            f"{name} names {name_layers(ids)}, but the draft takes {count} hidden states. "
            f"Name that many, such as {example}."
        )
    if not in_range(ids, depth):
        raise AuxLayerError(
            f"{name} names {_mismatch(ids, depth)} Use ids from 0 to {depth}, such as {example}."
        )
    return AuxLayers(tuple(ids), None, Origin.OVERRIDE, f"from {name}")


def _expect_agreement(claims: Claims) -> None:
    if claims.ids not in (claims.nested, _outputs_as_inputs(claims.nested)):
        raise AuxLayerError(
            f"The draft's config names {name_layers(claims.ids)} at its top level, but "
            f"{name_layers(claims.nested)} under eagle_config. Remove the wrong list, or choose "
            f"one, as in {_assignment(claims.ids)}."
        )


def _outputs_as_inputs(ids: Sequence[int]) -> tuple[int, ...]:
    return tuple(layer + 1 for layer in ids)


def in_range(ids: Sequence[int], depth: int) -> bool:
    return all(layer in range(depth + 1) for layer in ids)


def _mismatch(ids: Sequence[int], depth: int) -> str:
    return f"{name_layers(ids)}, but the target has {depth} layer{'s' if depth != 1 else ''}."


def name_layers(ids: Sequence[int]) -> str:
    *others, last = map(repr, ids)
    return f"layers {', '.join(others)} and {last}" if others else f"layer {last}"


def _assignment(ids: Sequence[int]) -> str:
    return f"{settings.AUX_LAYERS.name}={','.join(map(str, ids))}"
