"""The search and its statistics, on landscapes whose best point is known."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.tools.calibrate import search
from vllm_accel.tools.calibrate.search import Score

DEPTH, TEXTS, TOKENS = 36, 16, 50


def landscape(true, slopes=None, noise=0.002):
    def scorer(candidates, text):
        for ids in candidates:
            distances = (abs(one - other) for one, other in zip(ids, true, strict=True))
            loss = sum(a * b for a, b in zip(slopes or [0.05] * len(true), distances, strict=True))
            loss += 2 + text % 3 + random.Random(f"{ids}{text}").gauss(0, noise)
            yield Score(TOKENS, TOKENS * loss, round(TOKENS / loss))

    return scorer


def calibrated(scorer, declared, count=3, layers=range(DEPTH + 1)):
    origins = search.starting_points(declared, count, DEPTH)
    ranked = search.search(scorer, TEXTS, layers, origins)
    return search.winner(ranked, origins), ranked


@settings(max_examples=40)
@given(
    st.sets(st.integers(0, DEPTH), min_size=2, max_size=5).map(sorted).map(tuple),
    st.sampled_from([None, -1, 0, 1]),
)
def test_it_finds_any_ascending_layers(true, shift):
    declared = None if shift is None else tuple(each + shift for each in true)
    winner, ranked = calibrated(landscape(true), declared, len(true))
    assert winner == ranked[0]
    assert winner.aux_layers == true


def test_it_scores_the_declared_ids_their_shifts_and_the_default():
    _, ranked = calibrated(landscape((5, 18, 28)), (27, 17, 4))
    assert {each.origin: each.aux_layers for each in ranked if each.origin != "search"} == {
        "declared": (27, 17, 4),
        "declared + 1": (28, 18, 5),
        "declared - 1": (26, 16, 3),
        "declared, sorted": (4, 17, 27),
        "default": (2, 18, 33),
    }
    assert [each.aux_layers for each in ranked if each.tied_with_best] == [(5, 18, 28)]


def test_a_draft_that_was_trained_out_of_order_keeps_its_order():
    assert calibrated(landscape((30, 2, 9)), (29, 1, 9))[0].aux_layers == (30, 2, 9)


def test_ids_that_the_target_lacks_are_not_tried():
    winner, ranked = calibrated(landscape((2, 30, 58)), (2, 30, 58), layers=range(1, DEPTH))
    assert winner.aux_layers == (2, 30, DEPTH - 1)
    assert "declared" not in {each.origin for each in ranked}


def test_noise_does_not_overrule_the_declared_ids():
    first_is_ignored = landscape((5, 18, 28), slopes=(0, 0.05, 0.05), noise=0.0)

    def scorer(candidates, text):
        for ids, score in zip(candidates, first_is_ignored(candidates, text), strict=True):
            luck = (-1.0 if text % 2 else 0.9) * (ids[0] == 9)
            yield Score(TOKENS, score.cross_entropy + luck, score.right)

    winner, ranked = calibrated(scorer, (5, 18, 28))
    assert (ranked[0].aux_layers, winner.aux_layers) == ((9, 18, 28), (5, 18, 28))
    assert winner.tied_with_best


def test_an_overflow_ranks_last():
    def scorer(candidates, text):
        for ids, score in zip(candidates, landscape((5, 18, 28))(candidates, text), strict=True):
            yield Score(TOKENS, math.nan, 0) if ids[-1] > 30 else score

    winner, ranked = calibrated(scorer, None)
    assert (winner.aux_layers, ranked[-1].origin) == ((5, 18, 28), "default")
    assert not ranked[-1].tied_with_best


@pytest.mark.parametrize("texts", [4, 24])
def test_the_margin_covers_the_truth_95_times_in_100(texts):
    """With texts that differ in difficulty, which a margin over single tokens would ignore."""
    dice, covered = random.Random(0), 0
    for _ in range(2000):
        rights = [round(TOKENS * dice.gauss(0.5, 0.15)) for _ in range(texts)]
        mean, margin = search.interval(rights, [TOKENS] * texts)
        covered += abs(mean - 0.5) <= margin
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)
