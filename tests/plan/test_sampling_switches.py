"""Where probabilistic drafts and block verification are recommended."""

from dataclasses import replace

import pytest
from packaging.version import Version

from tests.plan import made_up
from vllm_accel.plan import sampling
from vllm_accel.plan.card import Card
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.rocm.card import RocmCard

CARD = Card(catalog.find("mi300x"))
DRAWN, BLOCK = {"draft_sample_method": "probabilistic"}, {"rejection_sample_method": "block"}


@pytest.mark.parametrize(
    ("speculation", "setup", "switches"),
    [
        ({}, {}, DRAWN | BLOCK),
        ({"method": "deepseek_mtp", "tokens": 1}, {}, DRAWN),
        ({"method": "dspark", "adaptive": True}, {}, DRAWN),
        ({"samples_drafts": True}, {}, BLOCK),
        ({"samples_drafts": True, "verification": "block"}, {}, {}),
        ({"verification": "block"}, {}, DRAWN),
        ({"verification": "synthetic"}, {}, {}),
        ({"method": "ngram"}, {}, {}),
        ({"method": "dfly"}, {}, {}),
        ({"greedy_only": True}, {}, {}),
        ({"prefill_only": True}, {}, {}),
        ({}, {"sharded_sampling": True}, {}),
        ({"samples_drafts": True}, {"watermarked": True}, {}),
        ({}, {"release": Version("0.23.0")}, {}),
        ({}, {"release": None}, {}),
    ],
)
def test_by_the_engine(speculation, setup, switches):
    engine = made_up.setup(made_up.speculation(**speculation), **setup)
    assert sampling.switches(engine, CARD) == switches


def test_by_the_card():
    llama = made_up.setup(made_up.speculation())
    deepseek = replace(llama, target=made_up.model("DeepseekV41ForCausalLM"))
    a2, small = (AscendCard(catalog.find(name)) for name in ("910b", "310p"))
    rocm = RocmCard(CARD.device)
    engines = [(llama, a2), (deepseek, a2), (llama, rocm), (llama, small), (deepseek, rocm)]
    assert [bool(sampling.switches(*each)) for each in engines] == [True] * 3 + [False] * 2


def advice(cache_gib, **changes):
    setup = made_up.setup(made_up.speculation(**changes))
    cache_bytes = cache_gib and cache_gib * 2**30
    return [note.message for note in sampling.advice(setup, CARD, 256, cache_bytes)]


def test_the_advice_names_its_memory_and_is_withheld_where_that_is_short():
    [roomy] = advice(cache_gib=40)
    assert '"draft_sample_method": "probabilistic", "rejection_sample_method": "block"' in roomy
    assert "188 MiB" in roomy  # 256 requests, 3 tokens, 128,256 logits and 2 bytes
    assert (advice(cache_gib=None), advice(cache_gib=2)) == ([roomy], [])
    [free] = advice(cache_gib=2, samples_drafts=True)
    assert "MiB" not in free
