"""Graphs, the drafter and the fallbacks, against vLLM's eager loop over Triton's interpreter."""

from collections import Counter
from dataclasses import dataclass

import pytest
import wrapt

from tests.support import drafts, engines, targets
from tests.support.isolated import isolated

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 9, "logprobs": 3}
# A sampled token depends on the random numbers, but the distribution that it came from does not.
SAMPLED = {"temperature": 0.7, "max_tokens": 1, "logprobs": 20, "seed": 1}


def requests(target):
    short, middle, long = target.prompts
    said = target.answers[0]
    return [
        (short, GREEDY),
        (long, GREEDY | {"prompt_logprobs": 2}),
        (middle, GREEDY | {"repetition_penalty": 1.4, "frequency_penalty": 0.5}),
        (short, GREEDY | {"presence_penalty": -2.0}),
        (short, GREEDY | {"logit_bias": {said[2]: -9.0}, "allowed_token_ids": [*said, 7, 8]}),
        (short, GREEDY | {"min_tokens": 4, "stop_token_ids": [said[1]]}),
        (short, GREEDY | {"_bad_words_token_ids": [said[2:4]]}),
        (short, SAMPLED | {"top_k": 5}),
        (middle, SAMPLED | {"top_p": 0.1}),
        (short, SAMPLED | {"min_p": 0.4}),
    ]


@dataclass
class Run:
    tokens: list
    logprobs: dict
    steps: Counter  # that each request took, which only the same drafts make the same
    interpreted: set
    fallbacks_unused: set
    replays: int


def run(target, speculative_config, path):
    from triton.runtime.interpreter import GridExecutor
    from vllm import SamplingParams

    from vllm_accel.platforms.host import fallbacks, worker  # noqa: F401  (the worker's imports come first)
    from vllm_accel.platforms.host.fallbacks import registry
    from vllm_accel.platforms.host.graphs.replay import Graph

    calls = Counter()

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(self, *args, **kwargs):
            calls[name(self)] += 1
            return original(self, *args, **kwargs)

        setattr(owner, method, counted)

    count(GridExecutor, "__call__", lambda launch: f"interpreted {launch.fn.__name__}")
    count(Graph, "__call__", lambda _: "replay")
    for name, (function, ignoring) in registry.DECLARED.items():
        noting = wrapt.FunctionWrapper(
            function, lambda f, _, a, k, name=name: calls.update([name]) or f(*a, **k)
        )
        registry.DECLARED[name] = noting, ignoring
    if path == "interpreter":
        fallbacks.install = lambda: None

    options = {"enforce_eager": path != "graphs", "logprobs_mode": "processed_logprobs"}
    engine = engines.start(target, speculative_config, block_size=16, **options).llm_engine
    for index, (prompt, sampling) in enumerate(requests(target)):
        parameters = SamplingParams(detokenize=False, **sampling)
        engine.add_request(str(index), {"prompt_token_ids": prompt}, parameters)
    outputs, steps = {}, Counter()
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs[int(output.request_id)] = output
            steps[output.request_id] += 1

    tokens, logprobs = [], {}
    for index, output in sorted(outputs.items()):
        answer, greedy = output.outputs[0], requests(target)[index][1]["temperature"] == 0
        tokens += [list(answer.token_ids)] * greedy
        for place, row in enumerate([*(output.prompt_logprobs or ())[1:], *answer.logprobs]):
            for token, each in row.items():
                if each.logprob > -1000:
                    logprobs[index, place, token, each.rank] = each.logprob
    interpreted = {name for name in calls if name.startswith("interpreted")}
    unused = {name.rpartition(".")[2] for name in registry.DECLARED if name not in calls}
    return Run(tokens, logprobs, steps, interpreted, unused, calls["replay"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    target = targets.tiny("llama")
    config = drafts.draft(tmp_path_factory.mktemp("draft"), target).speculative_config()
    paths = ("interpreter", "eager", "graphs")
    return {path: isolated(run, target, config, path) for path in paths}


@pytest.mark.parametrize("path", ["eager", "graphs"])
def test_the_results_and_the_drafts_are_the_interpreters(runs, path):
    fast, slow = runs[path], runs["interpreter"]
    assert fast.tokens == slow.tokens
    assert fast.logprobs == pytest.approx(slow.logprobs, abs=1e-3)
    assert fast.steps == slow.steps
    assert slow.steps["0"] < GREEDY["max_tokens"], "no draft token was accepted"


def test_no_step_enters_the_interpreter(runs):
    assert len(runs["interpreter"].interpreted) > 15
    assert runs["eager"].interpreted == runs["graphs"].interpreted == set()


def test_those_requests_reach_the_fallbacks(runs):
    # Grammars need a tokenizer, so the server's test covers them.
    others = {name for name in runs["eager"].fallbacks_unused if "ngram" not in name}
    assert others <= {"_apply_grammar_bitmask_kernel", "greedy_argmax"}


def test_graphs_are_replayed_unless_the_user_asks_for_eager(runs):
    assert runs["graphs"].replays > 10
    assert runs["eager"].replays == 0
