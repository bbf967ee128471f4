"""The README's `vllm serve` line, outside the clone and on a free port, through openai's client."""

import math
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import openai
import pytest

from tests.support.generated import ROOT
from tests.support.server import serve
from vllm_accel.tools import demo

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    [line] = [each for each in readme.splitlines() if f"vllm serve {demo.TARGET}" in each]
    variables, _, arguments = line.partition("vllm serve")
    env = dict(word.split("=") for word in variables.split())
    folder = tmp_path_factory.mktemp("elsewhere")
    with chdir(folder), serve(*shlex.split(arguments), env=env) as running:
        yield running


def chat(server, question=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    messages = [{"role": "user", "content": question}]
    return server.client.chat.completions.create(model=demo.TARGET, messages=messages, **options)


def said(server, question=QUESTION, **options):
    return chat(server, question, **options).choices[0].message.content


def test_it_answers_and_the_draft_helps(server):
    assert "Paris" in said(server)
    lines = server.get("/metrics").splitlines()
    (accepted,) = (x for x in lines if x.startswith("vllm:spec_decode_num_accepted_tokens_total"))
    assert float(accepted.split()[-1]) > 0


def test_one_warning_says_that_the_host_took_over(server):
    assert server.log().count("No accelerator was found") == 1


def test_the_plan_is_logged_once(server):
    for words in (
        "vllm-accel's plan:",
        "Aux layers:  5, 18, 28",
        "target HOST_ATTN",
        "draft HOST_ATTN",
    ):
        assert server.log().count(words) == 1, words
    assert "Using HOST_ATTN" not in server.log()


def test_a_stream_adds_up_to_the_answer(server):
    pieces = [chunk.choices[0].delta.content or "" for chunk in chat(server, stream=True)]
    assert len(pieces) > 3
    assert "".join(pieces) == said(server)


def test_log_probabilities(server):
    for place in chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content:
        assert place.logprob == max(each.logprob for each in place.top_logprobs)
        assert 0.05 < sum(math.exp(each.logprob) for each in place.top_logprobs) <= 1.001


def test_a_seed_gives_the_same_answer_in_any_batch(server):
    def story(seed):
        return said(server, "Tell me a story.", temperature=1.0, top_p=0.95, seed=seed)

    with ThreadPoolExecutor(4) as clients:
        together = list(clients.map(story, range(4)))
    assert len(set(together)) > 1
    assert together == [story(seed) for seed in range(4)]


def test_structured_output(server):
    choices = ["Lisbon, I believe", "Oslo, I believe"]
    assert said(server, extra_body={"structured_outputs": {"choice": choices}}) in choices


def test_a_prompt_that_is_too_long_is_refused_and_the_server_goes_on(server):
    with pytest.raises(openai.BadRequestError):
        said(server, "word " * 9000)
    assert "Paris" in said(server)
