"""The stages alone, on plain data."""

import ast
from dataclasses import replace

import pytest

from tests.plan import made_up
from tests.support.generated import ROOT
from vllm_accel.compat.configs import Parallel
from vllm_accel.findings import Severity
from vllm_accel.methods.eagle.fields import IDS_KEY, LLAMA, MLA
from vllm_accel.patching.patch import State, Status
from vllm_accel.patching.registry import registry
from vllm_accel.plan import planner
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.rocm.card import RocmCard

MI300X = RocmCard(catalog.find("mi300x"))
PATCHES = {patch.name: patch for patch in registry().patches}


def drafted(target="LlamaForCausalLM", **fields):
    draft = made_up.model(fields={"architectures": [LLAMA], **fields})
    return made_up.speculation(made_up.model(target), draft=draft)


MLA = {"architectures": [MLA[0]]}
ASKS_FOR = {
    "acceptance-watch": drafted(),
    "aiter-mla-verify": drafted(**MLA),
    "ascend-aux-layers": drafted(**{IDS_KEY: [1, 2, 3]}),
    "ascend-draft-head": drafted(vocab_size=8),
    "ascend-draft-rope": drafted(**MLA),
    "ascend-draft-rotation": made_up.speculation(made_up.model(quantization="ascend")),
    "ascend-shared-experts": made_up.speculation(made_up.model(experts=4)),
    "aux-capture": drafted(**{IDS_KEY: [3, 2, 1]}),
    "aux-layers": drafted(eagle_config={IDS_KEY: [1, 2, 3]}),
    "aux-pipeline": replace(drafted(), parallel=Parallel(pipeline=2)),
    "compile-cache-key": drafted(**{IDS_KEY: [3, 2, 1]}),
    "config-guard": drafted(),
    "draft-activation": drafted(architectures=["Eagle3LlamaForCausalLM"], hidden_act="gelu"),
    "draft-backend": drafted(),
    "draft-lookup": drafted(),
    "draft-reader": drafted(),
    "draft-window": drafted(),
    "lookup-stats": drafted(),
    "draft-tensor-names": drafted(),
    "draft-without-aux": drafted(eagle_config={"use_aux_hidden_state": False}),
    "llama-draft-eagle31": drafted(fc_norm=True),
    "longcat-ngram-history": drafted("LongcatFlashNgramForCausalLM"),
    "minimax-m2-draft": drafted(architectures=["Eagle3MiniMaxM2ForCausalLM"]),
    "minimax-m2-target": drafted("MiniMaxM2ForCausalLM"),
    "mla-draft-eagle31": drafted(**MLA, norm_output=True),
    "mla-draft-rope": drafted(**MLA, rope_parameters={"rope_type": "default"}),
    "triton-mla-graphs": drafted(**MLA),
    "triton-mla-lengths": drafted(**MLA),
    "whole-vocabulary-map": drafted(vocab_size=8, draft_vocab_size=8),
}
# Its answer comes from 0.18's own validator: see tests/patches/test_allow_list.py.
NEEDS_VLLM = "eagle3-allow-list"


@pytest.fixture(autouse=True)
def without_vllm(monkeypatch):
    monkeypatch.setattr(planner, "vllm_version", lambda: "0.35.0")
    monkeypatch.setattr(type(PATCHES[NEEDS_VLLM]), "required_by", lambda *_: False)


@pytest.mark.parametrize("name", sorted(PATCHES.keys() - {NEEDS_VLLM}))
def test_a_configuration_that_wants_a_patch_hears_that_it_was_declined(name, monkeypatch):
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_LOOKUP", "on")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_WINDOW", "256")
    patch = PATCHES[name]
    assert patch.required_by(ASKS_FOR[name])
    assert not patch.required_by(made_up.speculation(method="custom_class", draft=None))
    [finding] = planner.patches(
        Plan(), {patch: Status(State.DECLINED, "it moved")}, MI300X
    ).findings
    assert finding.severity is (Severity.WARNING if patch.optional else Severity.REFUSAL)
    assert f"{name}, which is declined: it moved. It works on vLLM 0." in finding.message


def test_a_workers_patch_is_planned_for_the_release_and_the_vendor_that_have_it(monkeypatch):
    waiting = {PATCHES["ascend-aux-layers"]: Status(State.WAITING, "")}
    ascend = AscendCard(catalog.find("910b"))
    assert planner.patches(Plan(), waiting, ascend).patches == ()
    monkeypatch.setattr(planner, "vllm_version", lambda: "0.18.0")
    assert planner.patches(Plan(), waiting, ascend).patches == ("ascend-aux-layers",)
    assert planner.patches(Plan(), waiting, MI300X).patches == ()


def test_a_stage_returns_its_refusal_with_the_numbers_and_the_way_out():
    plan = planner.aux_layers(Plan(), made_up.setup(drafted(**{IDS_KEY: [2, 30, 58]})))
    [finding] = plan.findings
    assert (plan.aux_layers, finding.id) == (None, "aux-layers-unavailable")
    assert "layers 2, 30 and 58, but the target has 32" in finding.message
    assert "VLLM_ACCEL_AUX_LAYERS=2,16,29" in finding.message


def files_with(found):
    files = [*(ROOT / "vllm_accel").rglob("*.py"), *(ROOT / "patches").glob("*.py")]
    having = (file for file in files if any(map(found, ast.walk(ast.parse(file.read_text())))))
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
        "vllm_accel/plugin.py",
        "vllm_accel/plan/policy.py",
        "vllm_accel/tools/check/examine.py",  # only to say that it ignores it
    ]


@pytest.mark.parametrize(
    ("speculation", "card", "ignored"),
    [
        (drafted(), MI300X, []),
        (drafted(**MLA), MI300X, ["window"]),
        (drafted(), AscendCard(catalog.find("310p")), ["window"]),
        (made_up.speculation(method="dflash"), MI300X, ["window"]),
        (made_up.speculation(unpadded=True), MI300X, ["lookup"]),
        (made_up.speculation(method="ngram", draft=None), MI300X, ["lookup", "window"]),
    ],
)
def test_a_user_hears_where_lookup_or_a_window_cannot_be(speculation, card, ignored, monkeypatch):
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_LOOKUP", "on")
    monkeypatch.setenv("VLLM_ACCEL_DRAFT_WINDOW", "256")
    plan = planner.proposals(Plan(), made_up.setup(speculation), card)
    assert [each.id for each in plan.findings] == [f"{each}-unavailable" for each in ignored]
    assert plan.lookup == ("lookup" not in ignored)
    assert plan.draft_window == (None if "window" in ignored else 256)


@pytest.mark.parametrize(
    ("trained", "advice"), [(1024, ["=1024 "]), (4096, ["=2048 "]), (8192, [])]
)
def test_a_window_is_suggested_for_a_draft_that_was_trained_on_less(trained, advice):
    plan = planner.proposals(Plan(draft_max_length=trained), made_up.setup(drafted()), MI300X)
    assert all(a in each.message for a, each in zip(advice, plan.findings, strict=True))
