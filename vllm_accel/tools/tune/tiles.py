"""Sweeps the verify kernels' tile settings on this card, at one model's shapes."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from vllm_accel.kernels.interpreter import interpreting
from vllm_accel.kernels.verify import stopwatch, stored_tiles
from vllm_accel.kernels.verify.launch import Card
from vllm_accel.kernels.verify.problems import TOLERANCE, Shape, random_problem, relative_error
from vllm_accel.kernels.verify.tiles import CHOICES, Tile
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.tune.records import Heads

GAIN = 1.03
"""A setting has to beat the one before it by this much."""
# (requests, context), which count equally.
LOADS = ((1, 2048), (16, 2048), (16, 16384))
CHECKED_CONTEXT = 2501

Timer = Callable[[Tile], float | None]
"""None for a tile that does not run, or is wrong."""


def sweep(heads: Heads, query_lengths: tuple[int, ...], folder: str) -> tuple[str, float]:
    """Stores the winners. Gives their file, and their mean speed-up over the usual tiles."""
    from vllm.platforms import current_platform

    device = torch.device(current_platform.device_type)
    shape = Shape(
        *(heads.queries, heads.kv, heads.size, heads.rope),
        window=heads.window,
        dtype=getattr(torch, heads.dtype),
        fp8=current_platform.fp8_dtype() if heads.fp8 else None,
    )
    card, group = Card.of(device), heads.queries // heads.kv
    longest = {card.tile(shape.size, group * tokens): tokens for tokens in sorted(query_lengths)}
    found = [descend(tile, _timer(card, shape, n, device)) for tile, n in longest.items()]
    path = stored_tiles.file_of(Path(folder), card, shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    card = replace(card, tuned=tuple(tile for tile, _ in found))
    write_atomically(path, stored_tiles.to_json(card, shape))
    return str(path), statistics.geometric_mean(gain for _, gain in found)


def descend(usual: Tile, seconds: Timer) -> tuple[Tile, float]:
    """One field at a time, since each setting takes seconds to compile."""
    if (start := seconds(usual)) is None:
        raise RuntimeError(f"the usual tile is wrong on this card, or does not run: {usual}")
    best, least = usual, start
    for field in CHOICES:
        for tile in _variants(best, field):
            if (taken := seconds(tile)) and taken * GAIN < least:
                best, least = tile, taken
    # The least of many timings flatters its tile, so the two are timed once more.
    again, best_again = seconds(usual), seconds(best)
    gain = again / best_again if again and best_again else 1.0
    return (best, gain) if best != usual and gain > GAIN else (usual, 1.0)


def _variants(tile: Tile, field: str) -> Iterator[Tile]:
    for value in CHOICES[field]:
        changed = replace(tile, **{field: value})
        if field == "warps" and tile.slices > 1:
            changed = replace(changed, slices=value)
        if changed != tile and changed.slices in (1, changed.warps):
            yield changed


def _timer(card: Card, shape: Shape, tokens: int, device: torch.device) -> Timer:
    clock = stopwatch.for_device(device, interpreting())
    ragged = [(tokens, CHECKED_CONTEXT), (1, 37), (0, 0), (tokens, tokens + 150)]
    checked = random_problem(shape, ragged, device)
    expected, _ = checked.reference()
    timed = [random_problem(shape, [(tokens, context)] * n, device) for n, context in LOADS]

    def seconds(tile: Tile) -> float | None:
        tuned, out = replace(card, tuned=(tile,)), checked.blank_output()
        try:
            checked.solve(checked.scratch(tuned), out)
        except Exception:  # Triton has many ways to say that a tile does not fit.
            return None
        if relative_error(out, expected) > TOLERANCE[shape.dtype]:
            return None
        runs = (partial(each.solve, each.scratch(tuned), each.blank_output()) for each in timed)
        return statistics.geometric_mean(clock.seconds(clock.capture(run)) for run in runs)

    return seconds
