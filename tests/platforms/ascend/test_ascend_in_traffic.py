"""Graphs, two ranks and async scheduling together, under real traffic on the simulated card."""

import pytest

from tests.platforms.ascend.serving import COMPILATION_MODE, prepare_the_card
from tests.platforms.ascend.test_drafting import only, survey
from tests.simulated.ascend import on_card
from tests.support import traffic
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]


def on_the_prepared_card(function, *args, env):
    def run():
        prepare_the_card()
        return function(*args)

    return on_card(run, env=env)


FLAGS = ("--dtype=float32", f"-cc.mode={COMPILATION_MODE}")
# The card has no compiler, and so its piecewise graphs are the breakable ones, which 0.23 lacks.
ENV = {"VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(LINE == "0.35"))}
ENV["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
# A draft's later steps also read rejected tokens, which depend on how requests were batched.
CARD = traffic.Card(on_the_prepared_card, FLAGS, ENV, rounded_steps=2)
IN_CI = {"0.35": "mtp on mla-moe in traffic, DP=2", "0.23": "eagle3 on dense in traffic, TP=2"}


def marked(name):
    lines = ["0.35"] if "piecewise" in name else ["0.35", "0.23"]
    return pytest.param(name, marks=[only(*lines), *[survey] * (name != IN_CI.get(LINE))])


@pytest.mark.parametrize("name", [marked(name) for name in traffic.CASES])
def test_tokens_are_transformers_and_acceptance_is_the_eager_engines(name):
    CARD.assert_serves_rightly(traffic.CASES[name])
