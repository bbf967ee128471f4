"""Each method in the vendors' own runners, on the simulated cards."""

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.methods.serving import serve
from tests.methods.test_in_the_engine import LOOKUP, case, proposals_of
from tests.platforms.ascend import serving as ascend_serving
from tests.simulated import ascend
from tests.simulated.rocm_card import engine as rocm
from tests.support.line import LINE

pytestmark = pytest.mark.slow


def on_rocm(tiny, config):
    return rocm.on_card(serve, tiny, config, enforce_eager=True)


def on_ascend(tiny, config, stock=False):
    def start(*args, **engine_args):
        return ascend_serving.start(*args, **engine_args)[0]

    return ascend.on_card(serve, tiny, config, start, stock=stock)


@pytest.mark.parametrize("card", [on_rocm, on_ascend])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        *case("mtp on GLM", "mtp"),
        *case("eagle", "eagle", in_ci=()),
        *case("parallel eagle3", "eagle3", ["0.23", "0.18"], in_ci=()),
        *case("draft_model", "draft_model", in_ci=()),
        *case("dflash on Llama", "dflash", ["0.35", "0.23"], in_ci=()),
        *case("dspark on Llama", "dspark", ["0.35"], in_ci=()),
    ],
)
def test_a_draft_gives_transformers_tokens_and_proposes_as_plain_torch(card, name, method):
    tiny = pair(name)
    served = card(tiny, tiny.speculative_config(method))
    assert served.answers == tiny.reference["answers"]
    # After a rejection, vllm-ascend's later steps read too much: see platforms/ascend.
    count = 1 if card is on_ascend and method in ("mtp", "eagle", "draft_model") else LENGTH
    wanted = proposals_of(tiny.reference)
    if (card, method, LINE) == (on_ascend, "draft_model", "0.18"):
        # One first token in 13 is not plain torch's, without the plugin too.
        stock = on_ascend(tiny, tiny.speculative_config(method), stock=True)
        count, wanted = LENGTH, {str(known): draft for known, draft in stock.proposals}
    for known, draft in served.proposals:
        right = wanted[str(known)][:count]
        assert draft[: len(right)] == right
    assert min(served.accepted(tiny.reference)) < 2 <= max(served.accepted(tiny.reference))


@pytest.mark.parametrize("card", [on_rocm, on_ascend])
@pytest.mark.parametrize(
    ("name", "method"),
    [*case("lookup", "ngram", in_ci=()), *case("lookup", "suffix", ["0.35"], in_ci=())],
)
def test_a_lookup_gives_transformers_tokens(card, name, method):
    tiny = pair(name)
    served = card(tiny, tiny.speculative_config(method, **(LOOKUP if method == "ngram" else {})))
    assert served.answers == tiny.reference["answers"]
    assert max(served.accepted(tiny.reference)) > 1
