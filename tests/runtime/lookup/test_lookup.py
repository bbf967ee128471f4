"""The search, the history and the counts, against plain Python."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.lookup.reference import copied
from tests.support.isolated import isolated
from vllm_accel.kernels.lookup import search
from vllm_accel.runtime.lookup.history import History
from vllm_accel.runtime.lookup.lookup import Copies, Lookup

CPU, LENGTH, VOCABULARY = torch.device("cpu"), 5, 50
TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=90), min_size=1, max_size=4)


def proposals(find, texts, width):
    """Each text arrives as a prompt and then in steps, each with rejected tokens behind it."""
    history = History(len(texts), width, CPU)
    requests = {
        str(n): SimpleNamespace(prompt_token_ids=text[:-3], output_token_ids=[])
        for n, text in enumerate(texts)
    }
    rows = history.rows_of(list(requests), requests)
    for part in (slice(-3, -1), slice(-1, None)):
        sampled = torch.tensor([[*text[part], -1, -1, -1][:3] for text in texts])
        history.append(rows, sampled, (sampled >= 0).sum(1))
    lookup = Lookup(find, len(texts), LENGTH, VOCABULARY, CPU)
    copies = lookup.find(history.tokens, rows, history.lengths[rows], max(map(len, texts)))
    return copies.over(torch.full((len(texts), LENGTH), 7)).tolist()


def assert_copies_as_python(find, texts, width):
    wanted = [copied(text[-width:], LENGTH) or [7] * LENGTH for text in texts]
    assert proposals(find, texts, width) == wanted


@given(TEXTS, st.sampled_from([20, 128]))
def test_torch_copies_after_the_longest_and_nearest_match(texts, width):
    assert_copies_as_python(search.search, texts, width)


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


def test_a_preempted_request_gives_its_row_away_and_comes_back_whole():
    history = History(1, 16, CPU)
    requests = {n: SimpleNamespace(prompt_token_ids=[len(n)], output_token_ids=[]) for n in "a"}
    history.rows_of(["a"], requests)
    requests["b"] = SimpleNamespace(prompt_token_ids=[4, 4], output_token_ids=[])
    history.rows_of(["b"], requests)
    requests["a"].output_token_ids += [5, 6]
    [row] = history.rows_of(["a"], requests)
    assert history.tokens[row, : history.lengths[row]].tolist() == [1, 5, 6]


def test_nothing_is_read_from_the_device():
    """A meta tensor has no values, so any read of one raises."""
    meta = torch.device("meta")
    lookup = Lookup(search.search, 2, LENGTH, VOCABULARY, CPU)
    lookup._steps, lookup._was_copied = lookup._steps.to(meta), lookup._was_copied.to(meta)
    history, rows = torch.zeros(2, 99, dtype=torch.int32, device=meta), torch.arange(2, device=meta)
    copies = lookup.find(history, rows, rows.int(), 99)
    scores = copies.as_certain(torch.zeros(2, LENGTH, VOCABULARY, device=meta), are_logits=True)
    assert copies.over(scores.argmax(2)).shape == (2, LENGTH)


@pytest.mark.parametrize("are_logits", [True, False])
def test_a_copy_has_probability_one_and_a_draft_keeps_its_own(are_logits):
    scores = torch.rand(2, 2, 4, dtype=torch.float16)
    copies = Copies(torch.tensor([[True], [False]]), torch.tensor([[3, 1], [-1, 9]]))
    copy, draft = copies.as_certain(scores, are_logits)
    assert draft.equal(scores[1])
    assert ((copy.float() / 100).softmax(1) if are_logits else copy.float()).equal(
        torch.eye(4)[[3, 1]]
    )
