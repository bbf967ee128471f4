"""Searches for the layers on which the draft is least surprised by the target."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from vllm_accel.methods import aux_layers
from vllm_accel.tools.calibrate import scores
from vllm_accel.tools.calibrate.scores import FEWEST_TEXTS, Score

Ids = tuple[int, ...]
Scorer = Callable[[Sequence[Ids], int], Sequence[Score]]
"""Scores candidates on the text of that number."""

MOST_ROUNDS = 8
FINALISTS_A_POSITION = 2


@dataclass(frozen=True)
class Candidate:
    aux_layers: Ids
    origin: str
    cross_entropy: float
    acceptance: float
    acceptance_margin: float
    tied_with_best: bool
    """Whether the data cannot tell its cross-entropy from the lowest."""


def starting_points(declared: Ids | None, count: int, depth: int) -> dict[Ids, str]:
    """What a trainer is likely to have used, likeliest first, and how each came about."""
    points = []
    if declared:
        points += [
            (declared, "declared"),
            (tuple(each + 1 for each in declared), "declared + 1"),
            (tuple(each - 1 for each in declared), "declared - 1"),
            (tuple(sorted(declared)), "declared, sorted"),
        ]
    points.append((aux_layers.spread(count, depth), "default"))
    found: dict[Ids, str] = {}
    for ids, origin in points:
        if len(ids) == count:
            found.setdefault(ids, origin)
    return found


class Search:
    """Sweeps each position on a few texts, and tries the best of each sweep on them all."""

    def __init__(self, scorer: Scorer, texts: int, layers: range) -> None:
        self._scorer, self._layers = scorer, layers
        self._scores: list[dict[Ids, Score]] = [{} for _ in range(texts)]
        self._few = max(FEWEST_TEXTS, texts // 4)

    def run(self, origins: Mapping[Ids, str]) -> list[Candidate]:
        """Every candidate that was scored on all the texts, by rising cross-entropy."""
        finalists = [ids for ids in origins if all(each in self._layers for each in ids)]
        best = self._ranked(finalists, self._few)[0]
        for _ in range(MOST_ROUNDS):
            swept, best = best, self._ranked([best, *self._promising(best)], self._few)[0]
            if best == swept:
                break
        for _ in range(MOST_ROUNDS):
            finalists += [best, *self._promising(best)]
            swept, best = best, self._ranked(finalists, len(self._scores))[0]
            if best == swept:
                break
        ranked = self._ranked(finalists, len(self._scores))
        return [self._describe(ids, origins.get(ids, "search"), best) for ids in ranked]

    def _promising(self, centre: Ids) -> list[Ids]:
        """The best few changes to each position, and the best of them all made at once."""
        sweeps = [self._sweep(centre, place) for place in range(len(centre))]
        self._ranked((ids for sweep in sweeps for ids in sweep), self._few)  # one pass for all
        sweeps = [self._ranked(sweep, self._few) for sweep in sweeps]
        others = [[ids for ids in sweep if ids != centre] for sweep in sweeps]
        found = [ids for sweep in others for ids in sweep[:FINALISTS_A_POSITION]]
        together = tuple(sweep[0][place] for place, sweep in enumerate(sweeps))
        return [*found, together] if _allowed(together, centre) else found

    def _sweep(self, centre: Ids, place: int) -> list[Ids]:
        changed = ((*centre[:place], layer, *centre[place + 1 :]) for layer in self._layers)
        return [ids for ids in changed if _allowed(ids, centre)]

    def _ranked(self, candidates: Iterable[Ids], texts: int) -> list[Ids]:
        unique = list(dict.fromkeys(candidates))
        for text, known in enumerate(self._scores[:texts]):
            if new := [ids for ids in unique if ids not in known]:
                known.update(zip(new, self._scorer(new, text), strict=True))
        return sorted(unique, key=lambda ids: scores.cross_entropy(self._of(ids, texts)))

    def _of(self, ids: Ids, texts: int | None = None) -> list[Score]:
        return [known[ids] for known in self._scores[:texts]]

    def _describe(self, ids: Ids, origin: str, best: Ids) -> Candidate:
        own = self._of(ids)
        accepted, behind = scores.acceptance(own), scores.excess(own, self._of(best))
        tied = math.isfinite(behind.mean) and behind.mean <= behind.margin
        entropy = scores.cross_entropy(own)
        return Candidate(ids, origin, entropy, accepted.mean, accepted.margin, tied)


def winner(ranked: Sequence[Candidate], origins: Mapping[Ids, str]) -> Candidate:
    """The best, unless the data cannot tell it from what a trainer is likelier to have used."""
    tied = {each.aux_layers: each for each in ranked if each.tied_with_best}
    return next((tied[ids] for ids in origins if ids in tied), ranked[0])


def _allowed(ids: Ids, centre: Ids) -> bool:
    """Trainers take layers in ascending order. A draft that does better out of it is let be."""
    return aux_layers.ascending(ids) or not aux_layers.ascending(centre)
