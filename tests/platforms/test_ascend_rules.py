"""Ascend's rules on plain data, in releases that no simulated platform has."""

from dataclasses import replace

import pytest
from packaging.version import Version

from tests.plan import made_up
from vllm_accel.compat.configs import Parallel, Transfer
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend import options, refusals
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.ascend.rules import RULES

WINDOWED = made_up.model(window=1024)
HYBRID = made_up.model(recurrent=True)
MLA_DRAFT = made_up.model(fields={"architectures": ["Eagle3DeepseekV3ForCausalLM"]})
GDN = made_up.model(
    recurrent=True,
    dtype="float16",
    text_fields={"model_type": "qwen3_5", "linear_num_key_heads": 16},
)
MTP_ON_310P = {"chip": "310p", "target": GDN, "draft": GDN, "method": "mtp"}
GLM = made_up.model("Glm5NextForCausalLM")
SHARED_EXPERTS = {"graph_mode": "FULL_DECODE_ONLY", "additional": {"enable_shared_expert_dp": True}}
STEP = made_up.model("Step3p5ForCausalLM")
ENTROPY = {"rejection_sampler_config": {"enable_entropy_verify": True}}
OWN_BLOCKS = {"block_size": 256, "prefix_caching": False, "chunked_prefill": False}


def outcome(release, chip="910b", engine=None, **speculation):
    """Return each finding's id, and whether a server would refuse to start over it."""
    release = release and Version(release)
    setup = replace(made_up.setup(made_up.speculation(**speculation)), release=release)
    card = AscendCard(catalog.find(chip), release=release, runner_v1=True, switches={})
    findings = card.limits(replace(setup, **engine or {}), Plan())
    return {one.id: one.severity == "refusal" and not one.unconfirmed for one in findings}


@pytest.mark.parametrize(
    ("release", "settings", "expected"),
    [
        *[(release, {}, {}) for release in ("0.18", "0.23", "0.35", "0.99", None)],
        ("0.18", {"target": WINDOWED}, {"ascend-window-ignored": True}),
        ("0.18", {"target": replace(WINDOWED, max_length=1024)}, {}),
        (
            "0.18",
            {"target": WINDOWED, "engine": {"speculation": None}},
            {"ascend-window-ignored": True},
        ),
        ("0.23", {"target": WINDOWED}, {}),
        ("0.23", {"engine": OWN_BLOCKS | {"speculation": None}}, {"ascend-block-size": True}),
        ("0.23", {"engine": OWN_BLOCKS | {"prefix_caching": True}}, {}),
        ("0.35", {"engine": OWN_BLOCKS}, {}),
        ("0.18", {"draft": MLA_DRAFT}, {"ascend-mla-draft": True}),
        ("0.23", {"target": replace(HYBRID, kv_heads=2)}, {"ascend-hybrid-pages": False}),
        ("0.23", {"target": replace(HYBRID, kv_heads=16)}, {"ascend-hybrid-pages": False}),
        ("0.18", {"target": replace(HYBRID, kv_heads=16)}, {}),
        ("0.23", {"parallel": Parallel(8, decode_context=2)}, {"ascend-context-parallel": True}),
        ("0.23", {"parallel": Parallel(16, decode_context=2)}, {}),
        ("0.35", {"chip": "310p"}, {"ascend-310p-bfloat16": True}),
        ("0.23", MTP_ON_310P | {"tokens": 7}, {}),
        ("0.23", MTP_ON_310P | {"tokens": 8}, {"ascend-draft-length": True}),
        ("0.35", MTP_ON_310P | {"tokens": 13}, {"ascend-draft-length": True}),
        ("0.35", MTP_ON_310P | {"tokens": 13, "chip": "910b"}, {}),
        ("0.35", {"target": GLM, "tokens": 7}, {}),
        ("0.35", {"target": GLM, "tokens": 8}, {"ascend-draft-length": False}),
        ("0.23", {"engine": SHARED_EXPERTS, "parallel": Parallel(4), "tokens": 5}, {}),
        (
            "0.23",
            {"engine": SHARED_EXPERTS, "parallel": Parallel(4, expert=True), "tokens": 5},
            {"ascend-flashcomm-graphs": True},
        ),
        ("0.35", {"speculator": "XPressSpeculator"}, {"ascend-speculator": False}),
        ("0.35", {"speculator": "LiLiCorrSpeculator"}, {"ascend-speculator": False}),
        ("0.35", {"speculator": "LiLiCorrSpeculator", "eager": True}, {}),
        ("0.35", {"engine": {"additional": ENTROPY}}, {"verification-lossy": False}),
        # On the card, vllm-ascend's own refusals are left to it.
        ("0.23", {"method": "mtp", "parallel": Parallel(pipeline=2)}, {}),
        # No fault lapses because a release number grew.
        ("0.99", {"tokens": 16}, {"ascend-draft-length": True}),
        (
            "0.99",
            {"target": STEP, "parallel": Parallel(2, expert=True)},
            {"ascend-sharded-states": False},
        ),
        # An unreadable version counts as affected, and only wrong output is then refused.
        (None, {"target": WINDOWED}, {"ascend-window-ignored": True}),
        (None, {"draft": MLA_DRAFT}, {"ascend-mla-draft": False}),
    ],
)
def test_a_rule_holds_only_within_its_scope(release, settings, expected):
    assert outcome(release, **settings) == expected


def test_each_rule_has_an_id_a_way_out_and_a_source():
    for rule in (*RULES, *refusals.RULES, *options.RULES):
        assert rule.id.startswith("ascend-")
        assert rule.way_out.endswith("."), rule.id
        assert rule.source.startswith("https://"), rule.id


@pytest.mark.parametrize(("release", "relayed"), [("0.23", False), ("0.35", True)])
def test_deepseeks_aux_states_do_not_cross_pipeline_stages_on_0_23(release, relayed):
    card = AscendCard(catalog.find("910b"), release=Version(release))
    target = made_up.model("DeepseekV3ForCausalLM", mla=True)
    assert card.relays_aux_states(target, is_hooked=False) == relayed
    assert card.relays_aux_states(made_up.model(), is_hooked=False)


@pytest.mark.parametrize(("role", "refused"), [(None, True), ("kv_producer", False)])
def test_mtp_across_pipeline_stages_is_refused_for_an_absent_card_on_0_23(role, refused):
    card = AscendCard(catalog.find("910b"), present=False, release=Version("0.23"), switches={})
    mtp = made_up.speculation(method="mtp", parallel=Parallel(pipeline=2))
    setup = made_up.setup(mtp, release=card.release, transfer=Transfer(role=role))
    assert [one.id for one in card.limits(setup, Plan())] == ["ascend-method"] * refused
