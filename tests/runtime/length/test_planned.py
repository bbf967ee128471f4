"""Which engines get `auto`, on plain data."""

from dataclasses import replace

import pytest
from packaging.version import Version

from tests.plan import made_up
from vllm_accel.compat import lengths
from vllm_accel.compat.configs import Parallel
from vllm_accel.patching.patch import PatchState, PatchStatus
from vllm_accel.patching.registry import registry
from vllm_accel.plan import planner, render
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.settings import Settings

MI300X = Card(catalog.find("mi300x"))


def npu(name):
    return AscendCard(catalog.find(name), release=None, runner_v1=False)


def plan(card=MI300X, auto=True, patches=None, speculation=None, **setup):
    setup = made_up.setup(made_up.speculation(**speculation or {}), **setup)
    facts = Facts(setup, card, Settings(auto_length=auto), patches=patches or {})
    return planner.draft_length(Plan(), facts)


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "dspark", "draft_model", "ngram"])
def test_each_method_can_have_it(method):
    made = plan(speculation={"method": method}, ranks_in_step=True)
    assert (made.features.lengths, made.findings) == ((0, 1, 2, 3), ())
    assert "drafts 0, 1, 2 or 3 tokens" in "".join(render.lines(made))


def test_fixed_is_the_default_and_the_plan_recommends_auto():
    made = plan(auto=False)
    assert (made.features.lengths, made.findings) == ((), ())
    assert "VLLM_ACCEL_DRAFT_LENGTH=auto" in "".join(render.lines(made))


@pytest.mark.parametrize(
    ("why", "engine"),
    [
        ("needs vLLM 0.35 or later", {"release": Version("0.23.0")}),
        ("your num_speculative_tokens_per_batch_size", {"speculation": {"scheduled": True}}),
        ("enable_adaptive_verification", {"speculation": {"adaptive": True}}),
        ("prefill node", {"speculation": {"prefill_only": True}}),
        ("it needs a draft", {"speculation": {"method": "single_forward"}}),
        ("pipeline", {"parallel": Parallel(pipeline=2)}),
        ("--monokernel", {"specialised_decode": True}),
        ("cannot agree", {"ranks_in_step": True, "ranks_meet": False}),
        ("decode context", {"card": npu("910b"), "parallel": Parallel(decode_context=2)}),
        ("310P", {"card": npu("310p")}),
        ("XLite", {"card": npu("a3"), "additional": {"xlite_graph_config": {"enabled": True}}}),
    ],
)
def test_the_plan_says_why_the_length_stays_fixed(why, engine):
    made = plan(**engine)
    [finding] = made.findings
    assert (made.features.lengths, finding.id, why in finding.message) == ((), "length-fixed", True)
    assert plan(auto=False, **engine) == Plan()


@pytest.mark.parametrize("name", planner.LENGTH_PATCHES)
def test_it_is_not_claimed_without_one_of_its_patches(name):
    [patch] = (patch for patch in registry().patches if patch.name == name)
    made = plan(patches={patch: PatchStatus(PatchState.DECLINED, "it moved")})
    assert replace(made, findings=()) == Plan()
    assert f"{name} is declined" in made.findings[0].message


def test_our_table_is_told_from_a_users():
    table = lengths.table_for((0, 1, 3))
    assert lengths.in_table(table) == lengths.in_table(list(map(list, table))) == (0, 1, 3)
    for users in (None, [], [(1, 64, 3)], [(1, 64, 3), (65, 10**6, 0)]):
        assert lengths.in_table(users) == ()
