"""The host's fast path for probabilistic drafts, against Triton's interpreter and exact chances."""

from collections import Counter
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare

from tests.runtime import few_tokens
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="It has no fallbacks.")]

SIZE, LENGTH, TEMPERATURE = 3, 3, 0.7
# Two Markov chains: the logits that follow each token. The draft never guesses a 2 after a 1.
TARGET = torch.tensor([[0.6, 0.0, -0.3], [-0.4, 0.5, 0.1], [0.2, -0.6, 0.4]])
DRAFT = torch.tensor([[0.0, 0.5, -0.1], [0.3, 0.2, -torch.inf], [0.5, -0.2, 0.0]])


def kernels():
    """Return vLLM's two functions, and then the host's."""
    from vllm_accel.platforms.host import interpreter, worker  # noqa: F401  (its imports come first)

    interpreter.prepare()
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

    from vllm_accel.platforms.host.fallbacks import registry

    stock = gumbel_sample, rejection_sample
    declared = (registry.DECLARED[f"{f.__module__}.{f.__name__}"] for f in stock)
    pairs = zip(declared, stock, strict=True)
    return stock, [registry.adapt(ours, theirs, ignoring) for (ours, ignoring), theirs in pairs]


class Batch:
    """Requests that draft and verify after their `last` tokens, at positions `at`."""

    def __init__(self, last, at, temperatures):
        self.last, self.at, self.temperatures = last, at, temperatures
        self.seeds = torch.arange(len(last))
        self.rows = self.seeds.flip(0)
        self.cache = SimpleNamespace(values=torch.zeros(len(last), LENGTH, SIZE), row_mapping=None)

    def draft(self, sample, follow=None):
        tokens = [self.last]
        for step in range(LENGTH):
            before = tokens[-1] if follow is None else follow[:, step]
            keys = self.rows, self.temperatures, self.seeds, self.at + step, True, True
            tokens.append(sample(DRAFT[before], *keys, self.cache.values, torch.tensor(step)))
        return torch.stack(tokens, dim=1)

    def verify(self, verify, tokens, block):
        steps, scale = torch.arange(LENGTH + 1), self.temperatures[self.rows, None, None]
        logits = TARGET[tokens] / scale.where(scale > 0, 1)
        edges = torch.arange(len(tokens) + 1, dtype=torch.int32) * len(steps)
        places = edges, (self.at[:, None] + steps).flatten(), self.rows
        expanded = self.rows.repeat_interleave(len(steps)), steps.repeat(len(tokens))
        inputs = logits.flatten(0, 1), self.cache, tokens.flatten(), *places, *expanded
        sampled, counts = verify(
            *inputs, self.temperatures, self.seeds, LENGTH, use_block_verification=block
        )
        return [row[:count] for row, count in zip(sampled.tolist(), counts.tolist(), strict=True)]


def beside_the_interpreter(stock, ours, block, requests=40):
    """Verify the same drafts with the same random numbers. Some are greedy, and some are padded."""
    import triton
    import triton.language as tl

    from vllm_accel.platforms.host.fallbacks import sampling

    @triton.jit
    def draw(out, seed, position):
        tl.store(out, tl.rand(tl.load(seed), tl.load(position)))

    def as_triton(seed, position, _=None, step=0):
        keys = torch.tensor([seed ^ (step * block << 32)]), torch.tensor([position])
        draw[(1,)](out := torch.zeros(1), *keys)
        return out.item()

    draw.fn.__globals__["tl"] = tl
    each = torch.arange(requests)
    batch = Batch(each % SIZE, each, (each % 8 > 0) * TEMPERATURE)
    tokens, cached = batch.draft(ours[0]), batch.cache.values.clone()
    if not block:
        batch.cache.values.zero_()
        batch.draft(stock[0], follow=tokens)
        assert batch.cache.values.equal(cached)
    tokens[1::6, 2:] = -1
    with mock.patch.object(sampling, "_uniform", as_triton):
        return [batch.verify(verify, tokens, block) for _, verify in (stock, ours)]


def answers(ours, block, requests=2000):
    """Return each request's first four tokens, and the tokens that a step gave on average."""
    texts, gains = [[0] for _ in range(requests)], []
    for _ in range(4):
        last, at = torch.tensor([(text[-1], len(text)) for text in texts]).T
        batch = Batch(last, at, (at.flip(0) <= 4) * TEMPERATURE)  # The finished ones are greedy.
        new = batch.verify(ours[1], batch.draft(ours[0]), block)
        texts = [text + tokens for text, tokens in zip(texts, new, strict=True)]
        gains = gains or list(map(len, new))
    return Counter(tuple(text[1:5]) for text in texts), sum(gains) / requests


def everything():
    stock, ours = kernels()
    return {b: (beside_the_interpreter(stock, ours, b), answers(ours, b)) for b in (False, True)}


@pytest.fixture(scope="module")
def found():
    return isolated(everything, env={"VLLM_ACCEL_PLATFORM": "host"})


@pytest.mark.parametrize("block", [False, True])
def test_it_accepts_what_the_interpreter_accepts(found, block):
    theirs, ours = found[block][0]
    assert [tokens[:-1] for tokens in ours] == [tokens[:-1] for tokens in theirs]
    assert set(map(len, ours)) == {1, 2, 3, 4}


@pytest.mark.parametrize("block", [False, True])
def test_answers_have_the_targets_distribution(found, block):
    seen, chances = found[block][1][0], (TARGET.double() / TEMPERATURE).softmax(1)
    every = list(product(range(SIZE), repeat=4))
    expected = [seen.total() * chances[[0, *text[:-1]], text].prod().item() for text in every]
    assert chisquare([seen[text] for text in every], expected).pvalue > 0.01


def test_block_verification_accepts_more(found):
    assert found[True][1][1] > 1.03 * found[False][1][1]


def serve(models, config):
    """Return the answers with the host's drafter and with vLLM's loop, and what was interpreted."""
    from triton.runtime.interpreter import GridExecutor

    llm = few_tokens.start(models, config)
    [speculator] = llm.collective_rpc(lambda worker: worker.model_runner.speculator)
    with mock.patch.object(GridExecutor, "__call__") as interpret:
        ours = few_tokens.generate(llm, 30, temperature=TEMPERATURE)
        del speculator.propose
        return ours, few_tokens.generate(llm, 30, temperature=TEMPERATURE), interpret.call_count


def test_an_engine_samples_exactly_and_stays_out_of_the_interpreter(tmp_path):
    models = few_tokens.build(tmp_path)
    config = models.eagle3(draft_sample_method="probabilistic", rejection_sample_method="block")
    ours, by_vllms_loop, interpreted = isolated(serve, models, config)
    assert (ours, interpreted) == (by_vllms_loop, 0)
    assert (
        models.departure(ours, lambda logits: logits / TEMPERATURE) < 3.5 < models.departure(ours)
    )
