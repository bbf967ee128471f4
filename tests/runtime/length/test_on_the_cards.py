"""A varying draft length under full graphs and async scheduling, on the simulated cards."""

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.platforms.ascend import serving as ascend_serving
from tests.platforms.rocm.deployments import AITER
from tests.runtime.length.serving import AUTO, serve
from tests.simulated import ascend
from tests.simulated.rocm_card import engine as rocm
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="its length is fixed")]
survey = pytest.mark.survey


def in_graphs(*args, **engine_args):
    from tests.simulated.any_card.graphs import COUNTS

    return serve(*args, async_scheduling=True, **rocm.FULL_GRAPHS, **engine_args), COUNTS.steps


def on_rocm(tiny, config):
    return rocm.on_card(in_graphs, tiny, config, env=AUTO | AITER)


def on_ascend(tiny, config):
    def start(*args, **engine_args):
        return ascend_serving.start(*args, **engine_args)[0]

    return ascend.on_card(in_graphs, tiny, config, start, env=AUTO)


@pytest.mark.parametrize("card", [on_rocm, on_ascend])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("mtp on GLM", "mtp"),
        pytest.param("dflash on Llama", "dflash", marks=survey),
        pytest.param("draft_model", "draft_model", marks=survey),
        pytest.param("lookup", "ngram", marks=survey),
    ],
)
def test_no_step_leaves_the_graphs(card, name, method):
    tiny = pair(name)
    sizes = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {}
    served, steps = card(tiny, tiny.speculative_config(method, **sizes))
    assert served.answers == tiny.reference["answers"]
    assert not served.failures
    assert sum(served.accepted.values()) > 0
    decodes = [step for step in steps if step.tokens and max(step.tokens) <= 1 + LENGTH]
    print(steps)
    assert {step.tokens[0] for step in decodes} == set(range(1, LENGTH + 2))
    assert [step for step in decodes if step.target_replays != 1] == []
    assert method == "ngram" or served.eager_draft_passes == 0
