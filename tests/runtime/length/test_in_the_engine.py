"""A varying draft length in the real engine, on the host."""

import pytest

from tests.methods.pairs import LENGTH, pair
from tests.runtime.length.serving import AUTO, serve
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="its length is fixed")]
survey = pytest.mark.survey


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("mtp", "mtp"),
        ("dflash, distilled", "dflash"),
        ("draft_model", "draft_model"),
        ("lookup", "ngram"),
        pytest.param("eagle", "eagle", marks=survey),
        pytest.param("dspark", "dspark", marks=survey),
        pytest.param("mtp on Qwen3.5", "mtp", marks=survey),
        pytest.param("lookup on Qwen3-Next", "ngram", marks=survey),
        pytest.param("lookup", "suffix", marks=survey),
    ],
)
def test_no_change_of_length_changes_a_token(name, method):
    target = pair(name)
    sizes = {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {}
    config = target.speculative_config(method, **sizes)
    answers, verified, _, failures = isolated(serve, target, config, env=AUTO)
    assert answers == [target.reference["answers"]] * 2
    assert sorted(verified) == list(range(LENGTH + 1))
    assert not failures
