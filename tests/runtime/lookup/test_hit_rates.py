"""Lookup's choice between a copy and the draft, on made-up texts whose drafts are known."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.runtime.lookup.reference import copied
from vllm_accel.kernels.lookup.search import LONGEST_MATCH, search
from vllm_accel.runtime.lookup import hit_rates
from vllm_accel.runtime.lookup.history import History
from vllm_accel.runtime.lookup.lookup import Lookup

LENGTH, REQUESTS, WRONG, PROMPT = 3, 16, 999, 20


def new_lookup(rows=REQUESTS):
    return Lookup(search, History(rows, 256, torch.device("cpu")), LENGTH, 1000)


def texts_of(faithful, seed=0, size=160):
    """Each token goes on copying an earlier passage with that chance, or else begins another."""
    chance, texts = random.Random(seed), []
    for _ in range(REQUESTS):
        text, source = chance.sample(range(900), PROMPT), 0
        while len(text) < size:
            source = source + 1 if chance.random() < faithful else chance.randrange(len(text))
            text.append(text[source])
        texts.append(text)
    return texts


def serve(lookup, texts, right_for, length=LENGTH, choose=True, only_proposed=False):
    """Return the tokens a step, with a draft whose first `right_for` tokens are right."""
    texts, batch = torch.tensor(texts), list(range(len(texts)))
    for row in batch:
        lookup.admit(row, texts[row, :PROMPT].tolist())
    places, sampled = torch.arange(LENGTH + 1), torch.ones(len(batch), dtype=torch.int64)
    known, gains = torch.full_like(sampled, PROMPT), []
    while known.max() + 2 * len(places) < texts.shape[1]:
        rows = lookup.history.append(batch, texts.gather(1, known[:, None] + places), sampled)
        lookup.count(rows, torch.full_like(sampled, length), sampled - 1)
        known += sampled
        truth = texts.gather(1, known[:, None] + places[:length])
        drafted = truth.masked_fill(places[:length] >= right_for, WRONG)
        copies = lookup.find(rows, length)
        lookup.learn(copies, drafted, sampled, only_proposed)
        if not choose:
            copies.chosen[:, 0] = copies.sizes >= 2
        sampled = 1 + (copies.over(drafted) == truth).cumprod(1).sum(1)
        gains.append(sampled)
    return torch.cat(gains).float().mean().item()


@pytest.mark.parametrize("only_proposed", [False, True])
def test_a_perfect_draft_loses_next_to_nothing(only_proposed):
    texts = texts_of(faithful=0.7)
    assert serve(new_lookup(), texts, LENGTH, choose=False) < 0.9 * (LENGTH + 1)
    assert serve(new_lookup(), texts, LENGTH, only_proposed=only_proposed) > 0.98 * (LENGTH + 1)


@pytest.mark.parametrize("only_proposed", [False, True])
def test_beside_a_useless_draft_it_beats_copying_after_every_match_of_two(only_proposed):
    texts = texts_of(faithful=0.8)
    learnt = serve(new_lookup(), texts, 0, only_proposed=only_proposed)
    assert learnt > serve(new_lookup(), texts, 0, choose=False) > 1.5


@pytest.mark.parametrize("only_proposed", [False, True])
def test_it_follows_a_change_of_traffic_both_ways(only_proposed, monkeypatch):
    monkeypatch.setattr(hit_rates, "MEMORY", hit_rates.MEMORY // 4)
    monkeypatch.setattr(hit_rates, "FIRST_STEPS", 0)  # as on a server that has run for a while
    lookup, options = new_lookup(), {"only_proposed": only_proposed}

    def settled(right_for):
        return [serve(lookup, texts_of(0.8, n), right_for, **options) for n in range(6)][-1]

    assert settled(0) > 1.8
    assert settled(LENGTH) > 3.9
    assert settled(0) > 1.8


def test_the_choice_is_for_the_length_of_this_step():
    """This draft has its first token right, and no other."""
    lookup, texts = new_lookup(), texts_of(faithful=0.9)
    assert serve(lookup, texts, right_for=1) > 2.5
    assert serve(lookup, texts, right_for=1, length=1) > 1.99


def test_other_traffic_does_not_change_what_a_seeded_request_is_proposed():
    lookup = new_lookup()
    serve(lookup, texts_of(faithful=0.7), right_for=LENGTH)
    for row, (seed, temperature) in enumerate([(0, 1.0), (None, 1.0), (0, 0.0)]):
        sampling = SimpleNamespace(seed=seed, temperature=temperature)
        lookup.admit(row, [1, 2, 3, 4, 1, 2], sampling)
    assert lookup.find(torch.arange(3), LENGTH).chosen[:, 0].tolist() == [True, False, False]


def test_a_copys_confidence_is_the_chance_that_it_goes_on():
    lookup, faithful = new_lookup(), 0.9
    for seed in range(2):
        serve(lookup, texts_of(faithful, seed), right_for=0)
    lookup.admit(0, [*range(20), *range(LONGEST_MATCH)])
    lookup.admit(1, list(range(20)))
    rows = lookup.history.append([1, 0], torch.zeros(2, 1), torch.zeros(2, dtype=torch.int64))
    confidences = torch.full((REQUESTS, LENGTH), 0.25)
    lookup.write_confidences(lookup.find(rows, LENGTH), confidences)
    assert confidences[1].tolist() == pytest.approx([faithful] * LENGTH, abs=0.06)
    assert confidences[[0, *range(2, REQUESTS)]].eq(0.25).all()


@pytest.mark.parametrize("case", ["scored", "another request", "still in its prompt"])
def test_a_guess_is_scored_only_by_the_tokens_that_it_was_for(case):
    lookup, text = new_lookup(1), [1, 2, 3, 4, 5, 1, 2]
    assert copied(text, LENGTH) == [3, 4, 5]
    lookup.admit(0, text)
    none, three = torch.tensor([0]), torch.tensor([3])
    rows = lookup.history.append([0], torch.tensor([[0]]), none)
    sampled = none if case == "still in its prompt" else three
    lookup.learn(lookup.find(rows, LENGTH), torch.tensor([[3, 9, 9]]), sampled, False)
    if case == "another request":
        lookup.admit(0, [7] * len(text))
    lookup.count(lookup.history.append([0], torch.tensor([[3, 4, 9]]), three), three, three)
    draft, copy = (rates[2].tolist() for rates in lookup.hit_rates.rates())
    assert (draft, copy) == (([1, 0.5, 0.5], [1, 1, 0.5]) if case == "scored" else ([1] * 3,) * 2)
