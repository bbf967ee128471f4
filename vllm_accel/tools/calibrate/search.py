"""Searches for the layers on which the draft is least surprised by the target."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_accel.methods import aux_layers
from vllm_accel.tools import workload

Ids = tuple[int, ...]
FEWEST_TEXTS, MOST_ROUNDS, FINALISTS_A_POSITION = 4, 8, 2


class Score(NamedTuple):
    """The sums over one answer, for one choice of layers."""

    tokens: int
    cross_entropy: float
    right: int


@dataclass(frozen=True)
class ScoredLayers:
    aux_layers: Ids
    origin: str
    cross_entropy: float
    acceptance: float
    acceptance_margin: float
    tied_with_best: bool


def starting_points(declared: Ids | None, count: int, depth: int) -> dict[Ids, str]:
    """List what a trainer is likely to have used, likeliest first, and how each came about."""
    points: dict[Ids, str] = {}
    if declared and len(declared) == count:
        for shift, origin in ((0, "declared"), (1, "declared + 1"), (-1, "declared - 1")):
            points[tuple(layer + shift for layer in declared)] = origin
        points.setdefault(tuple(sorted(declared)), "declared, sorted")
    points.setdefault(aux_layers.spread(count, depth), "default")
    return points


def search(
    scorer: Callable[[Sequence[Ids], int], Iterable[Score]],
    texts: int,
    layers: range,
    origins: Mapping[Ids, str],
) -> list[ScoredLayers]:
    """Sweep each position on a few texts, and rank the best of each sweep on them all.

    `scorer` scores several choices of layers on the text of that number.
    """
    known: list[dict[Ids, Score]] = [{} for _ in range(texts)]
    few = max(FEWEST_TEXTS, texts // 4)

    def cross_entropy(ids: Ids, count: int) -> float:
        tokens, entropy, _ = map(sum, zip(*(scores[ids] for scores in known[:count]), strict=True))
        return math.inf if math.isnan(entropy) else entropy / tokens  # float16 can overflow.

    def ranked(choices: Iterable[Ids], count: int) -> list[Ids]:
        unique = list(dict.fromkeys(choices))
        for text, scores in enumerate(known[:count]):
            if new := [ids for ids in unique if ids not in scores]:
                scores.update(zip(new, scorer(new, text), strict=True))
        return sorted(unique, key=lambda ids: cross_entropy(ids, count))

    def promising(centre: Ids) -> list[Ids]:
        """Find the best few changes to each position, and the best of them all made at once."""
        places = range(len(centre))
        sweeps = [[(*centre[:p], layer, *centre[p + 1 :]) for layer in layers] for p in places]
        order = ranked((ids for sweep in sweeps for ids in sweep if _allowed(ids, centre)), few)
        sweeps = [[ids for ids in order if ids in sweep] for sweep in sweeps]
        together = tuple(sweeps[place][0][place] for place in places)
        others = [[ids for ids in sweep if ids != centre] for sweep in sweeps]
        changes = [ids for sweep in others for ids in sweep[:FINALISTS_A_POSITION]]
        return [*changes, together] if _allowed(together, centre) else changes

    finalists = [ids for ids in origins if set(ids) <= set(layers)]
    best = ranked(finalists, few)[0]
    for count, kept in ((few, []), (texts, finalists)):
        for _ in range(MOST_ROUNDS):
            kept += [best, *promising(best)]
            swept, best = best, ranked(kept, count)[0]
            if best == swept:
                break

    def describe(ids: Ids) -> ScoredLayers:
        tokens = [scores[ids].tokens for scores in known]
        accepted = interval([scores[ids].right for scores in known], tokens)
        # Paired by text, which is far sharper than the margins of the two would suggest.
        excess = [scores[ids].cross_entropy - scores[best].cross_entropy for scores in known]
        behind, margin = interval(excess, tokens)
        origin, tied = origins.get(ids, "search"), math.isfinite(behind) and behind <= margin
        return ScoredLayers(ids, origin, cross_entropy(ids, texts), *accepted, tied)

    return list(map(describe, ranked(finalists, texts)))


def winner(ranked: Sequence[ScoredLayers], origins: Mapping[Ids, str]) -> ScoredLayers:
    """Choose the best, unless the data cannot tell it from what a trainer is likelier to use."""
    tied = {row.aux_layers: row for row in ranked if row.tied_with_best}
    return next((tied[ids] for ids in origins if ids in tied), ranked[0])


def interval(sums: Sequence[float], tokens: Sequence[int]) -> tuple[float, float]:
    """Return the mean for a token, and half the width of its 95% interval."""
    (mean, error), freedom = workload.ratio(sums, tokens), len(tokens) - 1
    student = 1.96 + 2.37 / freedom + 3.9 / freedom**2  # Within 1% from three degrees up.
    return mean, student * error


def _allowed(ids: Ids, centre: Ids) -> bool:
    """Keep to ascending order, as trainers do, unless the draft does better out of it."""
    return aux_layers.ascending(ids) or not aux_layers.ascending(centre)
