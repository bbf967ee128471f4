"""Sweeps the verify kernels' tile settings on this card, at one model's shapes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from vllm_accel.compat.attention import Kind
from vllm_accel.compat.configs import Setup
from vllm_accel.kernels.verify import stopwatch
from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import TOLERANCE, Shape, random_problem
from vllm_accel.kernels.verify.tiles import CHOICES, LONGEST_UNSPLIT, Tile
from vllm_accel.plan import layers
from vllm_accel.platforms.attention import stored_tiles
from vllm_accel.tools.files import write_atomically

# A setting has to beat the one before it by this much.
GAIN = 1.03
# (requests, context), which count equally.
LOADS = ((1, 2048), (16, 2048), (16, 16384))
CHECKED_CONTEXT = 2501


def shapes_of(setup: Setup) -> Iterator[Shape]:
    """List one rank's share of each kind of layer that our kernels may serve."""
    from vllm.platforms import current_platform

    typical = layers.predicted(setup, "target"), layers.predicted(setup, "draft")
    models = setup.target, setup.speculation.draft if setup.speculation else None
    for layer, model in zip(typical, models, strict=True):
        if model is None or layer.kind is Kind.SPARSE or not layer.head_size:
            continue
        heads = model.heads_on_a_rank(setup.parallel)
        shape = Shape(heads.queries, heads.kv, layer.head_size)
        if layer.kind is not Kind.DENSE:
            rope = model.text_fields.get("qk_rope_head_dim") or 0
            shape = Shape(heads.queries * setup.parallel.decode_context, 1, shape.size - rope, rope)
        fp8 = current_platform.fp8_dtype() if layer.fp8_cache else None
        yield (shape := replace(shape, dtype=getattr(torch, setup.target.dtype), fp8=fp8))
        if isinstance(model.window, int) and model.window <= LONGEST_UNSPLIT:
            yield replace(shape, window=model.window)


def sweep(shape: Shape, query_lengths: Iterable[int], folder: Path) -> tuple[str, float]:
    """Store the fastest tiles. Returns their file, and their mean gain over the built-in ones."""
    from vllm.platforms import current_platform

    device = torch.device(current_platform.device_type)
    gpu, clock = Gpu.from_device(device), stopwatch.timer(device)

    def seconds(tokens: int, tile: Tile) -> float | None:
        tuned = replace(gpu, tuned=(tile,))
        ragged = [(tokens, CHECKED_CONTEXT), (1, 37), (0, 0), (tokens, tokens + 150)]
        try:
            if random_problem(shape, ragged, device).error(tuned) > TOLERANCE[shape.dtype]:
                return None
        except Exception:  # Triton has many ways to say that a tile does not fit.
            return None
        timed = (random_problem(shape, [(tokens, context)] * n, device) for n, context in LOADS)
        return geometric_mean(clock(problem.launcher(tuned)) for problem in timed)

    reached = gpu.longest_queries(shape.size, shape.heads // shape.kv_heads, query_lengths)
    gains = dict(descend(tile, partial(seconds, tokens)) for tile, tokens in reached.items())
    path = stored_tiles.file_of(folder, gpu, shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, stored_tiles.to_json(replace(gpu, tuned=tuple(gains)), shape))
    return str(path), geometric_mean(gains.values())


def descend(usual: Tile, seconds: Callable[[Tile], float | None]) -> tuple[Tile, float]:
    """Change one field at a time, since a tile takes seconds to compile. None is a wrong tile."""
    best, least = usual, seconds(usual)
    if least is None:
        raise RuntimeError(f"the built-in tile is wrong on this card, or does not run: {usual}")
    for field, values in CHOICES.items():
        start = best
        changed = [field, "slices"] if field == "warps" and start.slices > 1 else [field]
        for tile in (replace(start, **dict.fromkeys(changed, value)) for value in values):
            taken = tile != start and tile.slices in (1, tile.warps) and seconds(tile)
            if taken and taken * GAIN < least:
                best, least = tile, taken
    # The least of many timings flatters its tile, so the two are timed once more.
    again, best_again = seconds(usual), seconds(best)
    gain = again / best_again if again and best_again else 1.0
    return (best, gain) if best != usual and gain > GAIN else (usual, 1.0)
