"""A copy counts as drafted with probability 1, and leaves no trace in the draft's distributions."""

from unittest import mock

import pytest
import torch

from tests.runtime import few_tokens
from tests.runtime.few_tokens import LOOKUP, RUNNERS, SIZE
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_line,
    pytest.mark.skipif(LINE < "0.23", reason="It has no probabilistic drafts."),
]
PROBABILISTIC = {"draft_sample_method": "probabilistic"}


def with_and_without_certainty(models, config):
    from vllm_accel.runtime.lookup.lookup import Copies

    llm = few_tokens.start(models, config)
    texts, accepted = few_tokens.generate(llm, 10), few_tokens.accepted_tokens()
    with mock.patch.multiple(Copies, write_logits=mock.DEFAULT, write_probabilities=mock.DEFAULT):
        return texts, accepted, few_tokens.generate(llm, 3)


@pytest.mark.parametrize("runner", RUNNERS)
def test_sampling_stays_exact_because_a_copy_counts_as_certain(models, runner):
    config, env = models.eagle3(**PROBABILISTIC), LOOKUP | RUNNERS[runner]
    texts, accepted, uncertain = isolated(with_and_without_certainty, models, config, env=env)
    assert min(accepted.values()) > 5
    assert models.departure(texts) < 3.5 < models.departure(uncertain)


def seeded_before_and_after_other_traffic(models, config):
    llm = few_tokens.start(models, config)
    before = few_tokens.generate(llm, 6)
    few_tokens.generate(llm, 16, temperature=0, max_tokens=60)
    return before, few_tokens.generate(llm, 6)


@pytest.mark.skipif(LINE < "0.35", reason="Its sampler is slow, or ignores a draft's seed.")
def test_what_lookup_has_learnt_does_not_change_a_seeded_answer(models):
    config = models.eagle3(**PROBABILISTIC)
    before, after = isolated(seeded_before_and_after_other_traffic, models, config, env=LOOKUP)
    assert before == after


def before_and_after_copies(models, config):
    """Return the tokens that the draft gives a chance, after a prompt that has no match."""
    llm = few_tokens.start(models, config, max_num_seqs=1)
    [cache] = llm.collective_rpc(lambda worker: worker.model_runner.speculator.draft_logits.values)

    def chances(prompt):
        few_tokens.generate(llm, 1, [prompt], max_tokens=2)
        return cache[0].softmax(1)

    before = chances([0, 1, 2, 3, 4])
    for token in range(SIZE):
        chances([token] * 5)
    return before, chances([0, 1, 2, 3, 4])


@pytest.mark.skipif(LINE < "0.35", reason="It has no DFlash2.")
def test_a_copy_does_not_skew_later_requests_of_a_dflash2_draft(models):
    config = models.dflash2(candidates=4) | PROBABILISTIC
    before, after = isolated(before_and_after_copies, models, config, env=LOOKUP)
    assert before.count_nonzero(1).tolist() == [4] * few_tokens.LENGTH
    assert torch.equal(after, before)
