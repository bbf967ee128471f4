"""When a step of lookup's or of the watch's raises, the server goes on and its output is right."""

import logging
import pkgutil
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest

from tests.runtime import few_tokens
from tests.runtime.few_tokens import LOOKUP, RUNNERS
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

PROBABILISTIC = {"draft_sample_method": "probabilistic"} if LINE >= "0.23" else {}
# Each function, with its part and the call at which it raises.
STEPS = {
    "lookup.history:History.__init__": ("draft-lookup", 0),
    "lookup.history:History.admit": ("draft-lookup", 1),
    "lookup.history:History.append": ("draft-lookup", 2),
    "lookup.lookup:Lookup.count": ("draft-lookup", 2),
    "lookup.lookup:Lookup.find": ("draft-lookup", 2),
    "lookup.lookup:Lookup.learn": ("draft-lookup", 2),
    "lookup.lookup:Copies.over": ("draft-lookup", 2),
    "lookup.lookup:Lookup.totals": ("lookup-stats", 2),
    "watch.tally:Tally.add": ("acceptance-watch", 1),
    "watch.metrics:Metrics._record": ("watch-metrics", 1),
}


@contextmanager
def failing(step, at_call, before_raising=lambda *_: None):
    path, _, name = f"vllm_accel.runtime.{step}".rpartition(".")
    owner, calls = pkgutil.resolve_name(path), count()
    original = getattr(owner, name)

    def fail(*args, **kwargs):
        if next(calls) == at_call:
            before_raising(*args)
            raise RuntimeError
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, fail):
        yield


@contextmanager
def with_lookup(runner):
    """Attach lookup for the length of a block, so that one engine serves every case."""
    from vllm_accel import guard
    from vllm_accel.kernels.lookup.search import search
    from vllm_accel.runtime.lookup.runners import attach

    drafter = getattr(runner, "speculator", None) or runner.drafter
    before = [(owner, dict(vars(owner))) for owner in (runner, drafter)]
    guard.failures.clear()
    attach(runner, search, synchronous=True)
    wrapped = [
        (owner, name, attributes.get(name))
        for owner, attributes in before
        for name, value in vars(owner).items()
        if value is not attributes.get(name)
    ]
    yield guard.failures
    for owner, name, original in wrapped:
        setattr(owner, name, original) if original else delattr(owner, name)


def serve_through_failures(models, config):
    from vllm_accel.runtime.lookup import runners

    with mock.patch.object(runners, "attach"):
        llm = few_tokens.start(models, config)
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    warnings, outcomes = [], {}
    logging.getLogger("vllm.vllm_accel.guard").addFilter(
        lambda record: record.levelno == logging.WARNING and warnings.append(record.getMessage())
    )
    for step, (_, at_call) in STEPS.items():
        with failing(step, at_call), with_lookup(runner) as failures:
            texts = few_tokens.generate(llm, 2, temperature=0, max_tokens=10)
            outcomes[step] = texts, list(failures), len(warnings)
        warnings.clear()
    if not PROBABILISTIC:
        return outcomes, None

    def ruin(copies, scores, *_):
        """Leave distributions by which every draft token would be accepted, in any later step."""
        scores.fill_(1e-9)
        if speculator := getattr(runner, "speculator", None):
            propose = speculator.propose

            def propose_and_ruin(*args, **kwargs):
                drafted = propose(*args, **kwargs)
                scores.fill_(-50)[..., 0] = 0
                return drafted

            speculator.propose = propose_and_ruin

    texts = []
    for first_seed in range(0, 32 if hasattr(runner, "drafter") else 8, 8):
        with failing("lookup.lookup:Copies._set", 0, ruin), with_lookup(runner) as failures:
            texts += few_tokens.generate(llm, 8, first_seed=first_seed, max_tokens=8)
            assert list(failures) == ["draft-lookup"]
    return outcomes, texts


def assert_greedy(models, texts):
    for prompt, answer in texts:
        assert answer == models.logits(prompt, answer).argmax(1).tolist()


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_step_may_fail(models, runner):
    config, env = models.eagle3(**PROBABILISTIC), LOOKUP | RUNNERS[runner]
    outcomes, after_ruin = isolated(serve_through_failures, models, config, env=env)
    for step, (texts, failed_parts, warnings) in outcomes.items():
        assert (failed_parts, warnings) == ([STEPS[step][0]], 1), step
        assert_greedy(models, texts)
    assert not PROBABILISTIC or models.departure(after_ruin) < 3.5


def fail_on_a_rank(worker, rank):
    if worker.rank == rank:
        worker.fault = failing("lookup.lookup:Copies.over", 3)
        worker.fault.__enter__()


def count_votes(worker):
    from vllm_accel.runtime.lookup import runners

    if not hasattr(worker, "votes"):
        worker.votes = runners._failed_on_any_rank = mock.Mock(wraps=runners._failed_on_any_rank)
    return worker.votes.call_count


def serve_on_two_ranks(models, config):
    def failures(_):
        from vllm_accel import guard

        return list(guard.failures)

    llm = few_tokens.start(models, config, tensor_parallel_size=2)
    llm.collective_rpc(count_votes)
    texts, failed = few_tokens.generate(llm, 2, temperature=0), [llm.collective_rpc(failures)]
    for rank in (1, 0):
        llm.collective_rpc(fail_on_a_rank, args=(rank,))
        texts += few_tokens.generate(llm, 2, temperature=0)
        failed.append(llm.collective_rpc(failures))
    return texts, failed, llm.collective_rpc(count_votes), few_tokens.accepted_tokens()


@pytest.mark.skipif(LINE < "0.35", reason="The ranks agree in the same way on every line.")
@pytest.mark.parametrize(
    "draft", ["greedy", pytest.param("probabilistic", marks=pytest.mark.survey)]
)
def test_a_failure_on_one_rank_does_not_part_the_ranks(models, draft):
    env = LOOKUP | {
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
    }
    config, off = models.eagle3(draft_sample_method=draft), ["draft-lookup"]
    texts, failed, votes, accepted = isolated(serve_on_two_ranks, models, config, env=env)
    assert_greedy(models, texts)
    assert failed == [[[], []], [[] if draft == "greedy" else off, off], [off, off]]
    assert any(votes) == (draft == "probabilistic")
    assert accepted["copied"] > 0
