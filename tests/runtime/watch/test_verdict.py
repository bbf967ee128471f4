"""The verdict and the advice, on made-up steps."""

import math
import pickle
import random
from dataclasses import replace

import pytest

from tests.plan import made_up
from vllm_accel import methods
from vllm_accel.methods.aux_layers import AuxLayers
from vllm_accel.methods.base import DraftPlan
from vllm_accel.plan.plan import Plan
from vllm_accel.plan.tuned_results import Key, Measured, Winner
from vllm_accel.runtime.length.controller import Report
from vllm_accel.runtime.watch.advice import advice
from vllm_accel.runtime.watch.break_even import BreakEven
from vllm_accel.runtime.watch.estimate import Estimate
from vllm_accel.runtime.watch.tally import Tally
from vllm_accel.runtime.watch.verdict import Judge, Verdict

_, HEALTHY, UNMEASURED, UNDER, COLLAPSED = Verdict
LENGTH = 3
ESTIMATE = Estimate(0.07)  # a break-even of 1.3
PLAN = Plan(aux_layers=AuxLayers((2, 4)))


def measured(*points, length=LENGTH):
    return Measured(Key({}, {}), (Winner(length, None, None, points),))


MEASURED = measured((1, 1.2), (64, 2.4))


def new_judge(result=None, method=methods.EAGLE3, estimate=ESTIMATE):
    return Judge(method, Tally(LENGTH), BreakEven(estimate, result))


def run(judge, rate, steps, load=1, seconds=1.0, length=LENGTH, report=None, requests_end=True):
    """Return the judgements of a draft whose tokens are each accepted at that rate."""
    dice, tally, judgements = random.Random(0), judge.tally, []
    for step in range(steps):
        tally.step(load, load if requests_end and step % 10 == 9 else 0)
        if length:
            runs = [math.log(1 - dice.random(), rate) if rate else 0 for _ in range(load)]
            accepted = [sum(n + 1 <= min(run, length) for run in runs) for n in range(LENGTH)]
            tally.add(load, load, load * length, accepted)
            judge.break_even.time(load, seconds * dice.uniform(0.97, 1.03))
        if tally.verdict_is_due:
            judgements.append(judge.judgement(report))
            tally.fade()
    return judgements


def verdicts(*args, **kwargs):
    return {judgement.verdict for judgement in run(*args, **kwargs)}


@pytest.mark.parametrize(
    ("rate", "load", "result", "verdict"),
    [
        (0.012, 1, None, COLLAPSED),
        (0.012, 64, MEASURED, COLLAPSED),
        (0.45, 1, None, HEALTHY),
        (0.15, 64, None, UNDER),
        (0.45, 64, None, UNMEASURED),
        (0.45, 1, MEASURED, HEALTHY),
        (0.45, 64, MEASURED, UNDER),
        (0.45, 200, MEASURED, UNDER),
        (0.8, 64, MEASURED, HEALTHY),
        (0.8, 70, MEASURED, HEALTHY),
        (0.8, 200, MEASURED, UNMEASURED),
        (0.45, 1, measured((64, 2.4)), UNMEASURED),
        (0.45, 1, measured((1, 1.4), length=1), UNMEASURED),
        (0.8, 1, measured((1, 1.4), length=1), HEALTHY),
    ],
)
def test_the_verdict(rate, load, result, verdict):
    assert verdicts(new_judge(result), rate, 300, load) == {verdict}


def card_seconds(load, length, free_tokens):
    """A step waits for memory up to `free_tokens`, and then for arithmetic."""
    verify = max(1 + 0.03 * length, load * (1 + length) / free_tokens)
    return verify + 0.07 * length * max(1, load / free_tokens)


@pytest.mark.parametrize("tuned_up_to", [0, 8])
@pytest.mark.parametrize("free_tokens", [6, 256])
@pytest.mark.parametrize("rate", [0.4, 0.8])
def test_it_is_never_wrong_as_the_load_rises_and_falls(rate, free_tokens, tuned_up_to):
    def break_even(load):
        return card_seconds(load, LENGTH, free_tokens) / card_seconds(load, 0, free_tokens)

    points = [(load, break_even(load)) for load in (1, 2, 4, 8) if load <= tuned_up_to]
    judge, last = new_judge(measured(*points) if points else None), {}
    gained = sum(rate**position for position in range(LENGTH + 1))
    for load in (1, 8, 32, 256, 1):
        steps, seconds = max(60, 16_000 // load), card_seconds(load, LENGTH, free_tokens)
        judgements = run(judge, rate, steps, load, seconds)
        last[load] = judgements[-1].verdict
        if gained < 0.95 * break_even(load):
            assert HEALTHY not in {judgement.verdict for judgement in judgements}, load
        if last[load] is UNDER:
            assert gained < break_even(load)
    assert last[1] is HEALTHY
    assert (last[32] is HEALTHY) == (free_tokens == 256)  # Its steps have not slowed down.


def test_slow_steps_at_a_light_load_do_not_vouch_for_a_heavy_one():
    judge = new_judge()
    run(judge, 0.6, 300)
    run(judge, 0.6, 300, seconds=3)  # a long context
    judgement = run(judge, 0.6, 30, load=64, seconds=3)[-1]
    assert (judgement.verdict, judgement.basis) == (UNMEASURED, "upper_bound")
    assert math.isnan(judgement.speed_up)


@pytest.mark.parametrize(
    ("rate", "report", "verdict", "basis", "speed_up"),
    [
        (0.6, Report(1, 1.1, 1.45), HEALTHY, "timed", 1.1),
        (0.6, Report(0, 1.0, 1.9), HEALTHY, "timed", 1),
        (0.6, Report(0, None, None), HEALTHY, None, 1),
        (0.6, Report(3, None, None), UNMEASURED, "upper_bound", math.nan),
        (0.15, Report(0, 1.0, 1.9), UNDER, "timed", 1),
        (0.01, Report(0, 1.0, 1.9), COLLAPSED, "timed", 1),
    ],
)
def test_the_servers_own_step_times_come_first(rate, report, verdict, basis, speed_up):
    judge = new_judge(measured((1, 1.2), (8, 1.3)))
    run(judge, rate, 30, load=64)
    # Nothing more is drafted, and the verdict must still be renewed.
    *_, judgement = run(judge, rate, 20_000, load=64, length=0, report=report)
    assert (judgement.verdict, judgement.basis) == (verdict, basis)
    assert judgement.speed_up == pytest.approx(speed_up, nan_ok=True)


@pytest.mark.parametrize(
    ("method", "load", "verdict"),
    [(methods.EAGLE3, 1, UNDER), (methods.EAGLE3, 8, HEALTHY), (methods.NGRAM, 1, HEALTHY)],
)
def test_a_draft_that_was_tried_only_briefly_is_judged_by_step_times(method, load, verdict):
    judge = new_judge(method=method)
    run(judge, 0.5, 8, load)
    judgements = run(judge, 0.5, 3000, load, length=0, report=Report(0, 1.0, 1.7))
    assert {judgement.verdict for judgement in judgements} == {verdict}
    if verdict is UNDER:
        said = advice(judgements[-1], judge, made_up.setup(made_up.speculation()), PLAN)
        assert "a draft costs more than that saves, so none is made" in said


def test_a_draft_that_just_breaks_even_draws_no_warning_in_a_long_run():
    assert verdicts(new_judge(measured((8, 1.875))), 0.5, 6000, load=8) == {HEALTHY}


def test_shorter_drafts_than_were_measured_need_less():
    assert verdicts(new_judge(MEASURED), 0.6, 100, load=64, length=1) == {HEALTHY}


def test_one_request_is_judged_only_if_it_is_very_long():
    judge = new_judge()
    assert not verdicts(judge, 0, 2000, requests_end=False)
    assert verdicts(judge, 0, 100, requests_end=False) == {COLLAPSED}


def test_it_outlasts_an_odd_request_and_still_follows_a_lasting_change():
    judge = new_judge()
    run(judge, 0.6, 5000)
    assert verdicts(judge, 0, 2000) == {HEALTHY}
    assert run(judge, 0, 4000)[-1].verdict is COLLAPSED


def test_its_memory_does_not_grow():
    judge = new_judge(MEASURED)
    run(judge, 0.5, 9 * 256)
    before = len(pickle.dumps(judge))
    run(judge, 0.5, 9 * 256 * 4)
    assert len(pickle.dumps(judge)) <= before + 8


@pytest.mark.parametrize(
    ("method", "rate", "collapsed"),
    [
        (methods.NGRAM, 0, False),
        (methods.SUFFIX, 0.02, False),
        (methods.DFLASH, 0.02, True),
        (methods.DFLASH, 0.2, False),
        (methods.MTP, 0.2, True),
        (methods.MTP, 0.7, False),
    ],
)
def test_the_threshold_is_the_methods(method, rate, collapsed):
    judge = new_judge(method=method, estimate=None)
    assert verdicts(judge, rate, 20, load=64) == {COLLAPSED if collapsed else UNMEASURED}


def advised(rate, load, result=MEASURED, method=methods.EAGLE3, plan=PLAN):
    judge = new_judge(result, method)
    *_, judgement = run(judge, rate, 4096 // load, load)
    speculation = made_up.speculation(method=method.name, draft=made_up.model(name="draft"))
    return advice(judgement, judge, made_up.setup(speculation), plan)


@pytest.mark.parametrize(
    ("rate", "load", "result", "said"),
    [
        (0.5, 64, MEASURED, "the cause is the load: with one request, the break-even is 1.20."),
        (0.4, 1, measured((1, 1.8)), "num_speculative_tokens is too high"),
        (0.5, 64, None, "may or may not pay with 64 requests at once"),
    ],
)
def test_a_good_draft_is_not_blamed(rate, load, result, said):
    with_auto = advised(rate, load, result, plan=replace(PLAN, length_could_vary=True))
    without = advised(rate, load, result)
    assert said in with_auto
    assert "VLLM_ACCEL_DRAFT_LENGTH=auto" in with_auto
    assert without.endswith("vllm-accel tune llama --draft draft")
    assert "layer" not in with_auto + without
    assert "auto" not in without


@pytest.mark.parametrize("load", [1, 64])
def test_a_weak_draft_is_blamed_at_any_load(load):
    said = advised(0.12, load, plan=replace(PLAN, length_could_vary=True))
    assert "so the load is not the cause. Likely causes: (1) The draft's layer ids, 2, 4" in said
    assert said.endswith("vllm-accel calibrate llama --draft draft")


def test_the_advice_is_the_methods():
    said = advised(0, 1, method=methods.MTP, plan=Plan())
    assert "MTP's acceptance has collapsed" in said
    assert "vllm-accel tune llama" in said
    guessed = replace(PLAN, draft=DraftPlan(layout="anchor-first", layout_guessed=True))
    said = advised(0, 1, method=methods.DSPARK, plan=guessed)
    assert "(1) The draft runs anchor-first, which is a guess" in said
    assert said.endswith("vllm-accel calibrate llama --draft draft")
