"""The search, the history and the counts, against plain Python."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.lookup.reference import copied
from tests.support.isolated import isolated
from vllm_accel.kernels.lookup import on_host, search
from vllm_accel.runtime.lookup.history import History, RowTable
from vllm_accel.runtime.lookup.lookup import Copies, Lookup
from vllm_accel.tools.selftest import lookup as selftest

CPU, LENGTH, VOCABULARY = torch.device("cpu"), 5, 50
TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=90), min_size=1, max_size=4)


def proposals(find, texts, width, distributions=None):
    """Each text arrives as a prompt and then in steps, each with rejected tokens behind it."""
    history = History(len(texts), width, CPU)
    for row, text in enumerate(texts):
        history.admit(row, text[:-3])
    for part in (slice(-3, -1), slice(-1, None)):
        sampled = torch.tensor([[*text[part], -1, -1, -1][:3] for text in texts])
        rows = history.append(list(range(len(texts))), sampled, (sampled >= 0).sum(1))
    copies = Lookup(find, history, LENGTH, VOCABULARY).find(rows, LENGTH, distributions)
    return copies.over(torch.full((len(texts), LENGTH), 7)).tolist()


def assert_copies_as_python(find, texts, width):
    wanted = [copied(text[-width:], LENGTH) or [7] * LENGTH for text in texts]
    assert proposals(find, texts, width) == wanted


@pytest.mark.parametrize("find", [search.search, on_host.search], ids=["torch", "numpy"])
@given(TEXTS, st.sampled_from([20, 128]))
def test_it_copies_after_the_longest_and_nearest_match(find, texts, width):
    assert_copies_as_python(find, texts, width)


@pytest.mark.slow
def test_the_triton_kernel_does_the_same():
    def check():
        import tests.conftest  # noqa: F401
        from vllm_accel.kernels.lookup import programs
        from vllm_accel.platforms.host import interpreter

        interpreter.prepare()
        programs._PLACES = 32

        @settings(max_examples=25)
        @given(TEXTS, st.sampled_from([20, 128]))
        def each(texts, width):
            assert_copies_as_python(programs.search, texts, width)

        each()

    isolated(check)


def test_it_reaches_128k_tokens_back_and_no_further():
    def after(distance):
        return [1, 2, 3, 4, 5, 6, 7, 8, 9] + [0] * (distance - 9) + [1, 2, 3, 4]

    found = proposals(search.search, [after(search.REACH - 4), after(search.REACH + 9)], 1 << 20)
    assert found == [[5, 6, 7, 8, 9], [7] * LENGTH]


@pytest.mark.parametrize("placeholder", [-1, VOCABULARY])
def test_a_placeholder_is_never_proposed(placeholder):
    text = [1, 2, 3, 4, placeholder, 9, 9, 9, 9, 1, 2, 3, 4]
    assert proposals(search.search, [text], 64) == [[7] * LENGTH]


def test_a_token_beyond_a_probabilistic_drafts_vocabulary_is_never_proposed():
    texts = [[7, 7, 45, 7, 7, 45, 7], [7, 7, 44, 7, 7, 44, 7]]
    narrow = torch.zeros(2, LENGTH, 45)
    assert proposals(search.search, texts, 64, narrow) == [[7] * LENGTH, [7, 44, 7, 7, 44]]


def test_a_preempted_request_gives_its_row_away_and_comes_back_whole():
    history = History(1, 16, CPU)
    table = RowTable(1, Lookup(search.search, history, LENGTH, VOCABULARY).admit)
    request = partial(SimpleNamespace, sampling_params=None)
    requests = {"a": request(prompt_token_ids=[1], output_token_ids=[])}
    table.rows_of(["a"], requests)
    requests["b"] = request(prompt_token_ids=[4, 4], output_token_ids=[])
    table.rows_of(["b"], requests)
    requests["a"].output_token_ids += [5, 6]
    [row] = table.rows_of(["a"], requests)
    assert history.tokens[row, : history.lengths[row]].tolist() == [1, 5, 6]


def test_nothing_is_read_from_the_device():
    """A meta tensor has no values, so any read of one raises."""
    meta = torch.device("meta")
    history = History(2, 99, CPU)
    lookup = Lookup(search.search, history, LENGTH, VOCABULARY)
    for holder in (history, lookup, lookup.hit_rates):
        tensors = {name: value for name, value in vars(holder).items() if torch.is_tensor(value)}
        vars(holder).update({name: tensor.to(meta) for name, tensor in tensors.items()})
    scores = torch.zeros(2, LENGTH, VOCABULARY, device=meta)
    rows = torch.arange(2, device=meta)
    lookup.hit_rates.score(rows)
    copies = lookup.find(rows, LENGTH, scores)
    lookup.learn(copies, scores.argmax(2), rows, only_proposed=True)
    lookup.write_confidences(copies, scores[..., 0])
    for edit in (copies.write_probabilities, copies.write_logits, copies.withdraw_logits):
        edit(scores)
    assert copies.over(scores.argmax(2)).shape == (2, LENGTH)


COPIES = Copies(*map(torch.tensor, ([2, 0], [[True], [False]], [[3, 1], [2, 0]], [4, 1])))


def test_a_copy_has_probability_one_and_a_draft_keeps_its_own():
    before = torch.rand(2, 2, 4)
    COPIES.write_probabilities(after := before.clone())
    assert after[0].equal(torch.eye(4)[[3, 1]])
    assert after[1].equal(before[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_copys_logits_are_certain_until_they_are_withdrawn(dtype):
    before = torch.rand(3, 2, 4, dtype=dtype) * 50
    COPIES.write_logits(cache := before.clone())
    assert (cache[2].float() / 100).softmax(1).equal(torch.eye(4)[[3, 1]])
    COPIES.withdraw_logits(cache)
    cache[2, :, 2] = -20  # as a draft does that writes only its candidates
    assert (cache[2].float() / 100).softmax(1).equal(torch.eye(4)[[2, 2]])
    assert cache[:2].equal(before[:2])


def test_distributions_are_edited_without_a_copy_of_their_size():
    scores = torch.zeros(3, 2, 100_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        COPIES.write_logits(scores)
        COPIES.withdraw_logits(scores)
        COPIES.write_probabilities(scores[:2])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_selftest_notices_a_wrong_search(monkeypatch):
    assert selftest.check()[0]
    right = on_host._score
    monkeypatch.setattr(on_host, "_score", lambda *args: right(*args) - 1)
    assert not selftest.check()[0]
