"""The planner alone, on plain data."""

import ast
from dataclasses import replace
from typing import get_args
from unittest import mock

import pytest
from packaging.version import Version

from tests.plan import made_up
from tests.releases import table
from tests.support.generated import ROOT
from vllm_accel import methods
from vllm_accel.compat import configs
from vllm_accel.compat.configs import Parallel
from vllm_accel.findings import Consequence, Severity
from vllm_accel.methods.base import DraftPlan
from vllm_accel.methods.eagle import fields
from vllm_accel.methods.eagle.fields import IDS_KEY, LLAMA
from vllm_accel.methods.mtp_head import Head
from vllm_accel.patching.patch import PatchState, PatchStatus
from vllm_accel.patching.registry import registry
from vllm_accel.plan import planner, reading
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Features, Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.selection.ranking import Choice
from vllm_accel.settings import Settings

MI300X, A2 = Card(catalog.find("mi300x")), Card(catalog.find("910b"))
PATCHES = {patch.name: patch for patch in registry().patches}
BOTH = Settings(lookup=True, window=256)
MLA = {"architectures": [fields.MLA[0]]}


def drafted(target="LlamaForCausalLM", **fields):
    draft = made_up.model(fields={"architectures": [LLAMA], **fields})
    return made_up.speculation(made_up.model(target), draft=draft)


def with_a_patch(name, state, card=MI300X, release="0.35.0", backend=None, missing=()):
    """The plan for an engine that asks for this one patch."""
    setup = made_up.setup(drafted(), release=release and Version(release), missing_fixes=missing)
    facts = Facts(setup, card, patches={PATCHES[name]: PatchStatus(state, "it moved")})
    return planner.patches(Plan(backends={"target": Choice(backend)}), facts)


ASKS_FOR = {
    "aiter-mla-verify": drafted(**MLA),
    "ascend-aux-layers": drafted(**{IDS_KEY: [1, 2, 3]}),
    "ascend-draft-head": drafted(vocab_size=8),
    "ascend-draft-rope": drafted(**MLA),
    "ascend-draft-rotation": made_up.speculation(made_up.model(quantization="ascend")),
    "ascend-shared-experts": made_up.speculation(made_up.model(experts=4)),
    "aux-capture": drafted(**{IDS_KEY: [3, 2, 1]}),
    "aux-layers": drafted(eagle_config={IDS_KEY: [1, 2, 3]}),
    "aux-pipeline": replace(drafted(), parallel=Parallel(pipeline=2)),
    "draft-activation": drafted(architectures=["Eagle3LlamaForCausalLM"], hidden_act="gelu"),
    "draft-backend": drafted(),
    "draft-reader": drafted(),
    "draft-tensor-names": drafted(),
    "draft-without-aux": drafted(eagle_config={"use_aux_hidden_state": False}),
    "llama-draft-eagle31": drafted(fc_norm=True),
    "longcat-ngram-history": drafted("LongcatFlashNgramForCausalLM"),
    "minimax-m2-draft": drafted(architectures=["Eagle3MiniMaxM2ForCausalLM"]),
    "minimax-m2-target": drafted("MiniMaxM2ForCausalLM"),
    "mla-draft-eagle31": drafted(**MLA, norm_output=True),
    "mla-draft-rope": drafted(**MLA, rope_parameters={"rope_type": "default"}),
    "mtp-head-config": made_up.speculation(made_up.model(overridden=True), method="mtp"),
    "quark-excluded-experts": made_up.speculation(
        made_up.model(quantization="quark", experts=4), method="mtp"
    ),
    "triton-mla-graphs": drafted(**MLA),
    "triton-mla-lengths": drafted(**MLA),
    "whole-vocabulary-map": drafted(vocab_size=8, draft_vocab_size=8),
}


@pytest.mark.parametrize("name", ASKS_FOR)
def test_a_patch_concerns_only_the_engines_that_can_meet_its_fault(name):
    assert PATCHES[name].concerns(made_up.setup(ASKS_FOR[name]))
    other = made_up.speculation(method="custom_class", draft=None)
    assert not PATCHES[name].concerns(made_up.setup(other))


@pytest.mark.parametrize("name", PATCHES)
def test_a_declined_patch_is_refused_only_where_the_output_would_be_wrong(name):
    patch = PATCHES[name]
    backends = getattr(patch, "backends", ())
    plan = with_a_patch(
        name, PatchState.DECLINED, backend=next(iter(backends), None), missing={name}
    )
    assert plan.patches == ()
    wrong = getattr(patch, "without", None) is Consequence.WRONG_OUTPUT
    if wrong and backends:  # The card's rules route around it.
        assert plan.findings == ()
        return
    [finding] = plan.findings
    assert finding.severity is (Severity.REFUSAL if wrong else Severity.WARNING)
    assert f"{name} is declined: it moved." in finding.message
    assert "It works on vLLM 0." in finding.message


@pytest.mark.parametrize(
    ("name", "state", "release", "severities"),
    [
        ("longcat-ngram-history", PatchState.DISABLED, "0.35.0", [Severity.REFUSAL]),
        ("longcat-ngram-history", PatchState.DISABLED, "0.99.0", [Severity.REFUSAL]),
        ("longcat-ngram-history", PatchState.DISABLED, None, [Severity.REFUSAL]),
        ("longcat-ngram-history", PatchState.DISABLED, "0.23.0", []),
        ("aiter-mla-verify", PatchState.FAILED, "0.23.0", [Severity.REFUSAL]),
        ("aiter-mla-verify", PatchState.DECLINED, "0.23.0", [Severity.REFUSAL]),  # after the choice
        ("aux-capture", PatchState.DISABLED, "0.35.0", [Severity.NOTE]),
        ("aux-capture", PatchState.FAILED, "0.35.0", []),
    ],
)
def test_a_patch_that_is_disabled_or_has_failed(name, state, release, severities):
    findings = with_a_patch(name, state, release=release, backend="ROCM_AITER_MLA").findings
    assert [finding.severity for finding in findings] == severities


def test_a_backends_fix_that_fails_is_refused_although_another_chose_the_backend():
    [finding] = with_a_patch("aiter-mla-verify", PatchState.FAILED, release="0.23.0").findings
    assert finding.severity is Severity.REFUSAL
    # This one's wrapper runs in every worker, whatever its backends.
    assert not with_a_patch("shared-cache-layout", PatchState.FAILED, release="0.23.0").findings


def test_layers_and_patches_are_judged_by_the_draft_as_the_plan_leaves_it():
    speculation = replace(drafted(), target=made_up.model(name="sparse"), may_set_cache_dtype=True)
    setup = made_up.setup(speculation, cache_dtype="fp8_ds_mla")
    planned = planner.setup_in_workers(Facts(setup, A2, Settings(aux_layers=(7, 1, 3))))
    assert planned.speculation.cache_dtype == "auto"
    for name in ("aux-capture", "ascend-aux-layers"):
        assert PATCHES[name].concerns(planned)
        assert not PATCHES[name].concerns(setup)


@pytest.mark.parametrize(("ids", "opened"), [([2, 16, 32], False), ([2, 16, 33], True)])
def test_the_targets_saved_config_is_opened_only_if_layers_are_missing(ids, opened):
    with mock.patch.object(configs, "is_shrunk") as is_shrunk:
        reading._is_shrunk(None, drafted(**{IDS_KEY: ids}))
    assert is_shrunk.called == opened


@pytest.mark.parametrize("release", table.load())
def test_a_workers_patch_is_planned_on_each_release_that_applies_it(release):
    for name in ("draft-without-aux", "mla-draft-rope", "longcat-ngram-history"):
        planned = with_a_patch(name, PatchState.WAITING, release=release).patches == (name,)
        assert planned == (name in table.load()[release]["applied"])


def test_a_patch_is_planned_only_for_its_vendor_and_its_backend():
    assert with_a_patch("ascend-aux-layers", PatchState.WAITING, A2, "0.18.0").patches
    assert not with_a_patch("ascend-aux-layers", PatchState.WAITING, MI300X, "0.18.0").patches
    assert with_a_patch("triton-mla-lengths", PatchState.APPLIED, backend="TRITON_MLA").patches
    assert not with_a_patch(
        "triton-mla-lengths", PatchState.APPLIED, backend="ROCM_AITER_MLA"
    ).patches


def test_a_refusal_has_the_numbers_and_the_way_out():
    plan = planner.plan_engine(made_up.facts(drafted(**{IDS_KEY: [2, 30, 58]}), MI300X))
    [finding] = plan.findings
    assert (plan.aux_layers, finding.id) == (None, "aux-layers-unavailable")
    assert "layers 2, 30 and 58, but the target has 32" in finding.message
    assert "VLLM_ACCEL_AUX_LAYERS=2,16,29" in finding.message


def test_disabling_aux_layers_claims_no_layers_and_keeps_other_refusals():
    head = made_up.model("SomeMTP", fields={"model_type": "deepseek_mtp"})
    for speculation, facts, ids in (
        (drafted(eagle_config={IDS_KEY: [1, 2, 3]}), {}, []),
        (made_up.speculation(method="mtp", draft=head), {"head": Head(())}, ["mtp-head-missing"]),
    ):
        setup = made_up.setup(speculation, missing_fixes=frozenset({"aux-layers"}))
        plan = planner.plan_engine(Facts(setup, MI300X, **facts))
        assert (plan.aux_layers, [finding.id for finding in plan.findings]) == (None, ids)


@pytest.mark.parametrize(
    ("speculation", "changes", "ignored"),
    [
        (drafted(), {}, []),
        (drafted(**MLA), {}, ["window"]),
        (drafted(), {"all_layers_windowed": True}, ["window"]),
        (made_up.speculation(method="dflash"), {}, ["window"]),
        (made_up.speculation(method="dfly"), {}, ["window"]),
        (made_up.speculation(unpadded=True), {}, ["lookup"]),
        (made_up.speculation(prefill_only=True), {}, ["lookup"]),
        (made_up.speculation(method="ngram", draft=None), {}, ["lookup", "window"]),
        (made_up.speculation(method="single_forward", draft=None), {}, ["lookup", "window"]),
    ],
)
def test_a_user_hears_where_lookup_or_a_window_cannot_be(speculation, changes, ignored):
    plan = planner.features(Plan(), Facts(made_up.setup(speculation, **changes), MI300X, BOTH))
    assert [finding.id for finding in plan.findings] == [f"{x}-unavailable" for x in ignored]
    assert plan.features == Features("lookup" not in ignored, None if "window" in ignored else 256)


def test_a_310p_has_no_window():
    facts = made_up.facts(drafted(), AscendCard(catalog.find("310p")), settings=BOTH)
    assert planner.features(Plan(), facts).features == Features(lookup=True)


@pytest.mark.parametrize("state", [PatchState.DISABLED, PatchState.DECLINED])
def test_the_plan_claims_no_feature_whose_patch_is_off(state):
    off = {PATCHES[name]: PatchStatus(state, "") for name in ("draft-lookup", "draft-window")}
    plan = planner.features(Plan(), made_up.facts(drafted(), MI300X, settings=BOTH, patches=off))
    assert plan.features == Features()
    assert [f"is {state.value}." in finding.message for finding in plan.findings] == [True, True]


@pytest.mark.parametrize(
    ("trained", "advice"), [(1024, ["=1024 "]), (4096, ["=2048 "]), (8192, [])]
)
def test_a_window_is_suggested_for_a_draft_that_was_trained_on_less(trained, advice):
    plan = Plan(draft=DraftPlan(max_length=trained))
    findings = planner.features(plan, made_up.facts(drafted(), MI300X)).findings
    assert all(text in finding.message for text, finding in zip(advice, findings, strict=True))


@pytest.mark.parametrize(("release", "refused"), [("0.23.0", True), (None, True), ("0.99", False)])
def test_ngram_beside_gated_deltanet_counts_an_unreadable_version_as_affected(release, refused):
    target = made_up.model(recurrent=True, text_fields={"linear_num_value_heads": 4})
    speculation = made_up.speculation(target, method="ngram", draft=None)
    setup = made_up.setup(speculation, release=release and Version(release))
    assert bool(planner.pairing(Plan(), Facts(setup, MI300X)).findings) == refused


def test_dfly_is_one_causal_pass_of_a_draft_that_vllm_reads_and_feeds():
    speculation = made_up.speculation(method="dfly")
    assert methods.DFLY.has_draft
    assert methods.DFLY.drafts_in_one_pass(speculation)
    assert methods.DFLY.is_causal(made_up.setup(speculation))
    assert not methods.uses_aux_states(speculation)


@pytest.mark.every_line
def test_each_method_of_vllms_has_a_record_or_is_knowingly_left_to_it():
    from vllm.config.speculative import SpeculativeMethod

    unknown = {m for m in get_args(SpeculativeMethod) if methods.named(m) not in methods.RECORDS}
    assert unknown <= {"medusa", "mlp_speculator", "custom_class"}


def files_with(matches):
    files = [*(ROOT / "vllm_accel").rglob("*.py"), *(ROOT / "patches").glob("*.py")]
    having = (file for file in files if any(map(matches, ast.walk(ast.parse(file.read_text())))))
    return sorted(str(file.relative_to(ROOT)) for file in having)


def test_no_code_decides_by_the_methods_name():
    def compares(node):
        return isinstance(node, ast.Compare) and "'eagle3'" in ast.unparse(node)

    # That is a field of the speculators format, and no method.
    assert files_with(compares) == ["vllm_accel/methods/eagle/dialects.py"]


def test_one_place_acts_on_the_mode_once_the_plugin_has_loaded():
    def reads(node):
        return isinstance(node, ast.Attribute) and ast.unparse(node).startswith(
            "settings.MODE.value"
        )

    assert files_with(reads) == [
        "vllm_accel/plan/policy.py",
        "vllm_accel/plugin.py",
        "vllm_accel/tools/check/examine.py",  # only to say that it ignores it
    ]
