"""A draft is refused exactly where vllm-ascend cannot allocate its cache."""

from unittest import mock

import pytest

from tests.patches.configs import refusal
from tests.platforms.ascend import models
from tests.platforms.ascend.starting import allocating
from tests.simulated.ascend import on_card
from tests.support import drafts
from tests.support.line import LINE
from tests.support.targets import tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

survey = [pytest.mark.survey] * (LINE != "0.23")


def error_of(folder, name, shape, tokens=3, mode="on"):
    with mock.patch.dict(drafts.STYLES, llama=drafts.STYLES["llama"] | shape):
        draft = drafts.draft(folder, tiny("llama")).speculative_config(tokens)
    return refusal(on_card, allocating, models.target(name), draft, env={"VLLM_ACCEL_MODE": mode})


@pytest.mark.skipif(LINE == "0.35", reason="It allocates this, with us and without.")
def test_a_dense_draft_beside_sparse_mla(tmp_path):
    assert "Use vllm-ascend 0.35" in error_of(tmp_path, "deepseek-v32", {})
    assert "_allocate_kv_cache_tensors" in error_of(tmp_path, "deepseek-v32", {}, mode="report")


@pytest.mark.parametrize(
    ("kv_heads", "tokens", "fails_on"),
    [
        pytest.param(4, 1, ["0.18", "0.23"], marks=pytest.mark.survey),
        pytest.param(2, 3, [], marks=pytest.mark.survey),
        pytest.param(1, 3, ["0.23"], marks=survey),
        pytest.param(1, 1, [], marks=pytest.mark.survey),
    ],
)
def test_a_draft_beside_a_hybrid_with_two_kv_heads(tmp_path, capsys, kv_heads, tokens, fails_on):
    shape = {"head_dim": 128, "num_key_value_heads": kv_heads}
    error = error_of(tmp_path, "qwen3-next", shape, tokens)
    foretold = "cache pages to be one size" in capsys.readouterr().out
    assert foretold == (error is not None) == (LINE in fails_on), error
    assert error is None or "page size" in error.splitlines()[-1]
