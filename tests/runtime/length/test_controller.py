"""The controller on traces, with no engine and no clock."""

import random
from collections import Counter
from itertools import count, product

import pytest

from benchmarks.length import modelled
from vllm_accel.plan.lengths import MOST_LENGTHS, candidates
from vllm_accel.runtime.length.controller import Controller, Load

LENGTHS = (0, 1, 2, 3, 5)
ONE, MANY = Load(1, 200), Load(64, 200)


def seconds(load, length):
    """Reading the weights costs as much as 40 tokens, and a draft's pass a tenth of that."""
    return 0.01 * (1 + 0.1 * length + load.requests * (1 + length) / 40)


def run(controller, load, rate, steps, cost=seconds, prompts=(0,), seed=0):
    """Return the length of each step."""
    dice, lengths = random.Random(seed), []
    for _ in range(steps):
        lengths.append(length := controller.choose(load))
        accepted = (
            next((n for n in range(length) if dice.random() > rate), length)
            for _ in range(load.requests)
        )
        controller.count(length, Counter(accepted))
        prompt = dice.choice(prompts)
        took = (cost(load, length) + prompt * 0.01 / 40) * dice.lognormvariate(0, 0.05)
        if lengths[-2:] == [length] * 2:
            controller.time(load, length, took, prompt)
    return lengths


def share_of_the_best(lengths, load, rate, cost=seconds):
    def speed(lengths):
        tokens = sum(rate**position for length in lengths for position in range(length + 1))
        return tokens / sum(cost(load, length) for length in lengths)

    return speed(lengths) / max(speed([length]) for length in LENGTHS)


@pytest.mark.parametrize(("requests", "rate"), list(product((1, 8, 64), (0.05, 0.4, 0.7, 0.95))))
def test_it_nears_the_best_length_from_nothing(requests, rate):
    load = Load(requests, 200)
    assert share_of_the_best(run(Controller(LENGTHS), load, rate, 1500), load, rate) > 0.96


def test_each_load_is_remembered():
    controller = Controller(LENGTHS)
    for load in (ONE, MANY):
        run(controller, load, 0.5, 300)
    for load in (ONE, MANY, ONE):
        assert share_of_the_best(run(controller, load, 0.5, 40), load, 0.5) > 0.95


@pytest.mark.parametrize("load", [ONE, MANY])
@pytest.mark.parametrize(("before", "after"), [(0.02, 0.95), (0.95, 0.02)])
def test_it_follows_a_change_of_text_within_a_few_hundred_steps(load, before, after):
    controller = Controller(LENGTHS)
    run(controller, load, before, 2000)
    assert share_of_the_best(run(controller, load, after, 600)[400:], load, after) > 0.95


def test_a_long_context_is_another_load():
    def cost(load, length):  # The cache is read once, however many tokens are verified.
        return seconds(load, length) + load.requests * load.context * 1e-7

    controller, long = Controller(LENGTHS), Load(64, 30_000)
    assert share_of_the_best(run(controller, MANY, 0.4, 500, cost), MANY, 0.4, cost) > 0.96
    assert share_of_the_best(run(controller, long, 0.4, 500, cost), long, 0.4, cost) > 0.96
    assert controller.report(MANY).length < controller.report(long).length


def test_it_learns_where_every_step_has_a_prefill():
    """Counted as part of a step, the prompts would make long drafts seem cheap."""
    lengths = run(Controller(LENGTHS), MANY, 0.3, 2000, prompts=(50, 200, 400, 800))
    assert share_of_the_best(lengths[500:], MANY, 0.3) > 0.95


def test_a_length_that_leaves_the_graphs_is_seldom_tried():
    def cost(load, length):
        return seconds(load, length) * (5 if length > 2 else 1)

    lengths = run(Controller(LENGTHS), ONE, 0.8, 3000, cost)
    assert share_of_the_best(lengths, ONE, 0.8, cost) > 0.95


def test_a_kernel_that_compiles_at_its_first_use_condemns_no_length():
    uses = Counter()

    def cost(load, length):
        uses[length] += 1
        return seconds(load, length) + 3 * (uses[length] <= 2)

    assert share_of_the_best(run(Controller(LENGTHS), ONE, 0.8, 500, cost), ONE, 0.8) > 0.95


def test_a_few_stalls_in_a_row_do_not_condemn_the_best_length():
    steps = count()

    def cost(load, length):
        return seconds(load, length) * (4 if 3000 <= next(steps) < 3004 else 1)

    lengths = run(Controller(LENGTHS), ONE, 0.95, 3600, cost)
    assert share_of_the_best(lengths[3100:], ONE, 0.95) > 0.97


def test_the_report_rests_on_timed_steps():
    controller = Controller(LENGTHS)
    assert (controller.report(ONE).speed_up, controller.report(ONE).break_even) == (None, None)
    run(controller, ONE, 0.7, 500)
    report = controller.report(ONE)
    break_even = seconds(ONE, report.length) / seconds(ONE, 0)
    tokens = sum(0.7**position for position in range(report.length + 1))
    assert report.break_even == pytest.approx(break_even, rel=0.1)
    assert report.speed_up == pytest.approx(tokens / break_even, rel=0.2)
    assert controller.report(MANY).speed_up is None
    run(controller, MANY, 0.2, 500)
    assert (controller.report(MANY).length, controller.report(MANY).speed_up) == (0, 1)


@pytest.mark.parametrize(
    ("card", "target"), list(zip(modelled.CARDS, modelled.TARGETS, strict=True))
)
def test_a_sample_of_the_modelled_cards(card, target):
    server = modelled.CARDS[card], modelled.TARGETS[target], [(256, 2000)]
    best = max(modelled.serve(*server, {256: length}.get) for length in LENGTHS)
    assert modelled.serve(*server, Controller(LENGTHS)) > 0.96 * best


def test_the_candidates_are_few_and_reach_from_nothing_to_the_ceiling():
    assert [candidates(most) for most in (1, 3, 5, 15)] == [
        (0, 1),
        (0, 1, 2, 3),
        (0, 1, 2, 3, 5),
        (0, 1, 3, 7, 15),
    ]
    for ceiling in range(1, 200):
        lengths = candidates(ceiling)
        assert list(lengths) == sorted({0, ceiling, *lengths})
        assert (len(lengths) <= MOST_LENGTHS, lengths[-1]) == (True, ceiling)
