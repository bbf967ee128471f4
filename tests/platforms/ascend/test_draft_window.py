"""A draft's window on the backends and caches of Ascend that cannot have one."""

import json
from dataclasses import replace

import pytest
from packaging.version import Version

from tests.plan import made_up
from tests.platforms.ascend.starting import allocating
from tests.simulated.ascend import on_card
from tests.support import drafts
from tests.support.targets import CONFIGS, Target, tiny
from vllm_accel.compat.attention import Layer
from vllm_accel.plan.planner import why_no_window
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.selection.options import Candidate

A5 = AscendCard(catalog.find("A5"), release=Version("0.35.0"))
QWEN3 = made_up.model("Qwen3ForCausalLM")


@pytest.mark.parametrize(
    ("backend", "target", "windowed", "ruled_out"),
    [
        ("ASCEND_FA", QWEN3, True, True),
        ("ASCEND_FA", QWEN3, False, False),
        ("ASCEND_FA", replace(QWEN3, heads=64), True, False),
        ("FLASH_ATTN", made_up.model(), True, True),
        ("ASCEND", QWEN3, True, False),
    ],
)
def test_a_backend_that_cannot_window_the_draft_is_ruled_out(backend, target, windowed, ruled_out):
    setup = made_up.setup(made_up.speculation(target))
    judged = A5.judge(Candidate(backend), Layer(role="draft", sliding_window=windowed), setup)
    assert bool(judged.fatal) == ruled_out


@pytest.mark.parametrize("cache_dtype", ["auto", "int8", "mxfp8"])
def test_a_quantised_cache_leaves_the_draft_without_a_window(cache_dtype):
    setup = made_up.setup(made_up.speculation(), cache_dtype=cache_dtype)
    assert (why_no_window(setup, A5) is None) == (cache_dtype == "auto")


@pytest.mark.slow
@pytest.mark.survey
def test_a_windowed_draft_starts_beside_flash_attention_on_an_a5(tmp_path, monkeypatch):
    shape = {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    qwen3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | shape | qwen3))
    monkeypatch.setitem(drafts.STYLES, "llama", drafts.STYLES["llama"] | shape)
    draft = drafts.draft(tmp_path / "draft", tiny("llama")).speculative_config()
    window = {"VLLM_ACCEL_DRAFT_WINDOW": "32"}
    started = on_card(allocating, Target("qwen3", tmp_path), draft, chip="A5", env=window)
    backends = [backend.rpartition(".")[2] for backend, _ in started.layers.values()]
    assert set(backends[:-1]) == {"AscendFlashAttentionBackend"}
    assert backends[-1] == "AscendAttentionBackend"
