import pickle
import random

import pytest

from vllm_accel.plan.tuned_results import Key, Measured, Winner
from vllm_accel.runtime.watch.verdict import Tally, Verdict

LENGTH = 3
MEASURED = Measured(Key({}, {}), (Winner(LENGTH, None, None, ((1, 1.2), (64, 2.4))),))


def verdicts(tally, rate, steps, batch=1, length=LENGTH, requests_end=True, dice=None):
    """Of a draft each of whose tokens is accepted at that rate, if those before it were."""
    dice, found = dice or random.Random(0), []
    for step in range(steps):
        runs = [[dice.random() < rate for _ in range(length)] for _ in range(batch)]
        accepted = [sum(all(run[: n + 1]) for run in runs) * (n < length) for n in range(LENGTH)]
        tally.finish(batch if requests_end and step % 50 == 49 else 0)
        tally.add(batch, batch * length, accepted)
        found.append(tally.verdict())
    return [each for each in found if each]


@pytest.mark.parametrize(
    ("rate", "batch", "measured", "verdict"),
    [
        (0.012, 1, None, Verdict.COLLAPSED),
        (0.012, 64, MEASURED, Verdict.COLLAPSED),
        (0.25, 64, None, Verdict.HEALTHY),
        (0.45, 1, MEASURED, Verdict.HEALTHY),
        (0.45, 64, MEASURED, Verdict.UNDER_BREAK_EVEN),
        (0.45, 200, MEASURED, Verdict.UNDER_BREAK_EVEN),
        (0.8, 64, MEASURED, Verdict.HEALTHY),
    ],
)
def test_the_verdict(rate, batch, measured, verdict):
    assert set(verdicts(Tally(LENGTH, measured), rate, 300, batch)) == {verdict}


def test_a_draft_that_just_breaks_even_draws_no_warning_in_a_long_run():
    at_par = Measured(Key({}, {}), (Winner(LENGTH, None, None, ((1, 1.875),)),))
    assert set(verdicts(Tally(LENGTH, at_par), 0.5, 6000, batch=8)) == {Verdict.HEALTHY}


def test_shorter_drafts_than_were_measured_need_less():
    found = verdicts(Tally(LENGTH, MEASURED), 0.6, 100, batch=64, length=1)
    assert set(found) == {Verdict.HEALTHY}


def test_one_request_is_judged_only_if_it_is_very_long():
    tally = Tally(LENGTH)
    assert not verdicts(tally, 0, 2000, requests_end=False)
    assert verdicts(tally, 0, 100, requests_end=False) == [Verdict.COLLAPSED]


def test_it_outlasts_an_odd_request_and_still_follows_a_lasting_change():
    tally = Tally(LENGTH)
    verdicts(tally, 0.5, 5000)
    assert set(verdicts(tally, 0, 2000)) == {Verdict.HEALTHY}
    assert verdicts(tally, 0, 4000)[-1] is Verdict.COLLAPSED


def test_its_memory_does_not_grow():
    tally = Tally(LENGTH, MEASURED)
    verdicts(tally, 0.5, 256)
    before = len(pickle.dumps(tally))
    verdicts(tally, 0.5, 256 * 40)
    assert len(pickle.dumps(tally)) <= before + 8
