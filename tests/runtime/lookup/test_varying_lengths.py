"""Lookup where the draft length changes from step to step, and with a draft's confidences."""

from collections import Counter
from itertools import chain, cycle, repeat
from unittest import mock

import pytest

from tests.runtime import few_tokens
from tests.runtime.few_tokens import LENGTH, LOOKUP
from tests.runtime.lookup.reference import copied
from tests.runtime.lookup.test_failures import assert_greedy, with_lookup
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="Its length is fixed.")]
TABLE = {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 2, 2], [3, 3, 1], [4, 16, 0]]}
SAMPLING = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}


class EveryChange:
    """A table that goes from each length to each other, whatever the batch."""

    lengths = cycle([3, 0, 0, 1, 3, 2, 0, 3, 3, 1, 0, 2, 1, 2])

    def __getitem__(self, requests):
        return next(self.lengths)


def serve_at_changing_lengths(models, config):
    from prometheus_client import REGISTRY

    from vllm_accel import guard

    llm = few_tokens.start(models, config)
    llm.llm_engine.engine_core.engine_core.scheduler.dynamic_sd_lookup = EveryChange()
    greedy = [text for n in (1, 2) for text in few_tokens.generate(llm, n, temperature=0)]
    sampled = few_tokens.generate(llm, 40, temperature=0.8, seed=None)
    counts = Counter()
    for sample in (each for family in REGISTRY.collect() for each in family.samples):
        counts[sample.name.removeprefix("vllm:")] += sample.value
    return greedy, sampled, counts, few_tokens.accepted_tokens(), guard.failures


@pytest.mark.parametrize("sampling", [{}, SAMPLING], ids=["greedy", "probabilistic"])
def test_output_and_counts_stay_right_at_any_length(models, sampling):
    config = models.eagle3(**TABLE, **sampling)
    greedy, sampled, counts, accepted, failures = isolated(
        serve_at_changing_lengths, models, config, env=LOOKUP
    )
    assert not failures
    assert_greedy(models, greedy)
    assert models.departure(sampled, lambda logits: logits / 0.8) < 3.5
    assert min(accepted.values()) > 10
    proposals, tokens = counts["accel_proposals_total"], counts["accel_proposed_tokens_total"]
    assert proposals == counts["spec_decode_num_drafts_total"]
    assert tokens == counts["spec_decode_num_draft_tokens_total"]
    assert proposals < tokens < 0.9 * LENGTH * proposals


def proposals_after_a_pause(models, config):
    """Return the proposals by the text before them, with none or six steps at length 0 first."""
    llm, runs = few_tokens.start(models, config, max_num_seqs=1), []
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    propose, states = runner.speculator.propose, runner.req_states
    assert type(propose.__self__).__name__ == "Drafter"

    def keep(*args, **kwargs):
        drafted = propose(*args, **kwargs)
        if kwargs["num_speculative_tokens"]:
            known = states.all_token_ids.gpu[0, : states.total_len.gpu[0]].tolist()
            runs[-1][tuple(known)] = drafted[0].tolist()
        return drafted

    runner.speculator.propose = keep
    for pause in (6, 0):
        lengths = chain([0] * pause, repeat(LENGTH))
        table = mock.MagicMock(**{"__getitem__.side_effect": lengths})
        llm.llm_engine.engine_core.engine_core.scheduler.dynamic_sd_lookup = table
        runs.append({})
        few_tokens.generate(llm, 1, temperature=0, max_tokens=24)
    return runs


def test_steps_that_draft_nothing_still_fill_the_drafts_cache(models):
    paused, steady = isolated(proposals_after_a_pause, models, models.eagle3(**TABLE))
    shared = paused.keys() & steady.keys()
    assert len(shared) >= 3
    assert [paused[text] for text in shared] == [steady[text] for text in shared]


def serve_with_confidences(models, config):
    """Return each step's text, proposal and confidences, and the drafts that vLLM has graded.

    Adaptive verification needs a card's graphs, so here vLLM only estimates and trims nothing.
    """
    from vllm.v1.worker.gpu.spec_decode.acceptance_estimator import OnlineAcceptanceEstimator

    llm, steps = few_tokens.start(models, config, max_num_seqs=1, enforce_eager=True), []
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    speculator, states = runner.speculator, runner.req_states
    speculator.enable_adaptive_verification = True
    estimator = speculator.acceptance_estimator = OnlineAcceptanceEstimator(
        1, LENGTH, runner.device
    )

    def keep(*args):
        hand_over(*args)
        confidences = speculator.draft_token_confidence_probs
        known = states.all_token_ids.gpu[0, : states.total_len.gpu[0]].tolist()
        own = confidences[0].equal(estimator.predictions[0])
        steps.append((known, states.draft_tokens[0].tolist(), own, confidences[0].tolist()))

    hand_over = runner.draft_tokens_handler.set_draft_tokens
    runner.draft_tokens_handler.set_draft_tokens = keep
    with with_lookup(runner) as failures:
        few_tokens.generate(llm, 1, temperature=0, max_tokens=30)
    return steps[:-1], estimator.counts[0].item(), failures  # The last step drafts nothing.


def test_under_adaptive_verification_a_copy_has_its_own_confidence(models):
    steps, graded, failures = isolated(serve_with_confidences, models, models.eagle3())
    assert not failures
    drafted = [draft != copied(known, LENGTH, shortest=1) for known, draft, *_ in steps]
    assert [by_the_estimator for _, _, by_the_estimator, _ in steps] == drafted
    assert all(0 < chance <= 1 for *_, chances in steps for chance in chances)
    assert 2 < graded == sum(drafted) < len(steps) - 2
