"""A node with the plugin agrees with one without it, or its plan says what to set on both."""

import inspect
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.methods.eagle import published
from tests.patches.configs import STOCK, engine_config
from tests.plan import made_up
from tests.plan.test_report_mode import block_draft, with_output_ids
from tests.simulated import cases
from tests.simulated.cases import Case
from tests.simulated.rocm import PINNED_AITER, on_rocm
from tests.support.drafts import DEFAULT_IDS
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny
from vllm_accel.findings import Severity
from vllm_accel.methods.eagle.fields import IDS_KEY
from vllm_accel.plan import nodes, planner
from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.card import Card
from vllm_accel.plan.facts import Facts
from vllm_accel.platforms import catalog
from vllm_accel.selection.options import Candidate, Fault, Options

slow, every_line = pytest.mark.slow, pytest.mark.every_line
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
AITER = {"VLLM_ROCM_USE_AITER": "1"}
SHUFFLED = AITER | {"VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1"}
FEATURES = {
    "VLLM_ACCEL_DRAFT_LENGTH": "auto",
    "VLLM_ACCEL_DRAFT_LOOKUP": "on",
    "VLLM_ACCEL_DRAFT_WINDOW": "16",
}


def nixl_hash(config, backend):
    """What vLLM's own handshake compares."""
    if LINE == "0.18":
        from vllm.distributed.kv_transfer.kv_connector.v1 import nixl_connector as nixl
    else:
        from vllm.distributed.kv_transfer.kv_connector.v1.nixl import metadata as nixl
    compute = nixl.compute_nixl_compatibility_hash
    older = "cross_layers_blocks" in inspect.signature(compute).parameters
    return compute(config, backend, *[False] * older)


def advice_of(config):
    return [one.message for one in plan_of(config).findings if one.id == "nodes-may-differ"]


def nested(ids):
    return lambda folder: published.plain(folder, {"eagle_config": {IDS_KEY: list(ids)}})


# By name: what writes the draft, its method, and the variables.
AGREEING = {
    "no ids": (published.plain, "eagle3", FEATURES),
    "the usual ids, nested": (nested(DEFAULT_IDS), "eagle3", FEATURES),
    "the same as outputs": (nested([layer - 1 for layer in DEFAULT_IDS]), "eagle3", {}),
    "the same by variable": (published.plain, "eagle3", {"VLLM_ACCEL_AUX_LAYERS": "2,4,5"}),
    "speculators": (published.speculators, "eagle3", FEATURES),
    "DFlash": (block_draft, "dflash", {"VLLM_ACCEL_DRAFT_LENGTH": "auto"}),
}
DIFFERING = {
    "other ids, nested": (nested([2, 3, 6]), "eagle3", {}),
    "ModelOpt": (published.modelopt, "eagle3", {}),
    "translated ids": (with_output_ids, "eagle3", {}),
    "other ids by variable": (published.plain, "eagle3", {"VLLM_ACCEL_AUX_LAYERS": "7,1,3"}),
    "DFlash by variable": (block_draft, "dflash", {"VLLM_ACCEL_AUX_LAYERS": "1,6"}),
}


def hashes(root, drafts):
    """For each draft: NIXL's hash, and the plan's advice."""
    from vllm.config import KVTransferConfig

    found = {}
    for name, (_, method, variables) in drafts.items():
        speculative = {"method": method, "model": str(root / name), "num_speculative_tokens": 3}
        with cases.as_a_new_process(variables):
            transfer = KVTransferConfig(**NIXL)
            config = engine_config(tiny("llama"), speculative, kv_transfer_config=transfer)
            found[name] = nixl_hash(config, "CUSTOM"), advice_of(config)
    return found


@slow
@pytest.mark.skipif(LINE < "0.35", reason="NIXL compares nothing of the draft's.")
def test_the_hashes_are_stocks_or_become_so_by_following_the_plan(tmp_path):
    for name, (write, *_) in (AGREEING | DIFFERING).items():
        write(tmp_path / name)
    ours, stock = (isolated(hashes, tmp_path, AGREEING | DIFFERING, env=env) for env in ({}, STOCK))
    assert {name: ours[name] for name in AGREEING} == {n: (stock[n][0], []) for n in AGREEING}
    for name in DIFFERING:
        digest, [advice] = ours[name]
        assert digest != stock[name][0], name
        assert stock[name][1] == [advice], "Report mode gives the same advice."
        file, setting = tmp_path / name / "config.json", re.search(r'"\w+": \[.*\]', advice)[0]
        file.write_text(json.dumps(json.loads(file.read_text()) | json.loads(f"{{{setting}}}")))
    mended, stock = (isolated(hashes, tmp_path, DIFFERING, env=env) for env in ({}, STOCK))
    assert mended == {name: (stock[name][0], []) for name in DIFFERING}
    assert all(mended[name][0] == ours[name][0] for name in DIFFERING), "The ids have moved."


ON_ROCM = {
    "dense": Case(),
    "AITER": Case(env=AITER | FEATURES),
    "MLA": Case("mla", env=AITER),
    "MLA without AITER": Case("mla", "mla"),
    "shuffled": Case(env=SHUFFLED),
    "variable": Case(env=AITER | {"VLLM_ACCEL_ATTENTION_BACKEND": "TRITON_ATTN"}),
}


def node(case, folder, env):
    """Return the hash with both backends, and the plan's advice."""
    with cases.as_a_new_process(case.env | env):
        args = case.args | {"kv_transfer_config": NIXL}
        config = cases.engine_config(replace(case, args=args), folder)
        for_the_draft = getattr(
            config.speculative_config, "apply_draft_overrides", lambda same: same
        )
        target = cases.backend_of(config, "target")
        draft = cases.backend_of(for_the_draft(config), "draft")
        return (nixl_hash(config, target.get_name()), target, draft), " ".join(advice_of(config))


def follow_the_advice():
    """For each case, list whether the two nodes agree, with the advice, until there is none."""
    cases.inspect_models_in_process()
    rounds = {name: [] for name in ON_ROCM}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in ON_ROCM.items():
            for _ in ("as given", "the target's", "the draft's"):
                (ours, advice), (stock, _) = (node(case, Path(folder), env) for env in ({}, STOCK))
                rounds[name].append((ours == stock, advice))
                if target := re.search(r"--attention-backend (\w+)", advice):
                    case = replace(case, args={"attention_backend": target[1]})
                elif draft := re.search(r'"attention_backend": "(\w+)"', advice):
                    case = replace(case, speculative={"attention_backend": draft[1]})
                else:
                    break
    return rounds


@slow
@every_line
@pytest.mark.parametrize(
    "arch", [pytest.param("gfx942", marks=[pytest.mark.survey] * (LINE < "0.35"))]
)
def test_rocms_backends_are_stocks_or_become_so_by_following_the_plan(arch):
    rounds = on_rocm(follow_the_advice, arch=arch, aiter=PINNED_AITER)
    for name, outcomes in rounds.items():
        assert all(agrees != bool(advice) for agrees, advice in outcomes), name
        assert outcomes[-1][0] or "and run vllm-accel" in outcomes[-1][1], name
    assert rounds["dense"] == [(True, "")]
    assert not rounds["shuffled"][0][0]
    assert not rounds["variable"][0][0]


@pytest.mark.parametrize(
    ("default", "tuned"), [(Candidate("A", slow="is slow"), None), (Candidate("A"), "B")]
)
def test_speed_alone_moves_no_backend(default, tuned):
    options = Options("target", "a card", (default, Candidate("B")), tuned=tuned)
    choice = nodes.backend_in_agreement(options, [], made_up.setup(made_up.speculation()))
    assert (choice.backend, choice.findings) == ("A", ())
    assert "on every node set --attention-backend B" in choice.reason


def test_a_fault_moves_the_backend_with_a_warning():
    faulty = Candidate("A", faults=(Fault("crashes"),))
    options = Options("target", "a card", (faulty, Candidate("B")))
    choice = nodes.backend_in_agreement(options, [], made_up.setup(made_up.speculation()))
    [finding] = choice.findings
    assert (choice.backend, finding.severity) == ("B", Severity.WARNING)
    assert "On every node, set --attention-backend B." in finding.message


@pytest.mark.parametrize(
    ("heeds", "setting"),
    [
        (True, "--attention-backend B, and the draft's"),
        (False, "VLLM_ACCEL_ATTENTION_BACKEND=B and run vllm-accel"),
    ],
)
def test_an_mla_backend_is_not_left_for_a_dense_draft_to_inherit(heeds, setting):
    options = Options("target", "a card", (Candidate("A"), Candidate("B")), tuned="B")
    speculation = made_up.speculation(made_up.model(mla=True))
    setup = made_up.setup(speculation, draft_inherits_backend=True, heeds_draft_backend=heeds)
    assert setting in nodes.backend_in_agreement(options, [], setup).reason


def test_a_drafts_own_cache_type_is_named():
    speculation = made_up.speculation(draft=made_up.model(name="draft"), may_set_cache_dtype=True)
    for shares in (False, True):
        setup = made_up.setup(speculation, cache_dtype="fp8_ds_mla", shares_cache=shares)
        plan = planner.plan_engine(Facts(setup, Card(catalog.find("mi300x"))))
        assert ('"kv_cache_dtype": "auto"' in str(plan.findings)) == shares


def as_planned_and_as_settled():
    from vllm.config import KVEventsConfig, KVTransferConfig

    plan_engine, setups, found = planner.plan_engine, [], {}
    planner.plan_engine = lambda facts: setups.append(facts.setup) or plan_engine(facts)
    names = "NixlConnector", "ExampleConnector", "OffloadingConnector"
    for name in (*names, "events", "nothing"):
        transfer = KVTransferConfig(**NIXL | {"kv_connector": name}) if name in names else None
        events = KVEventsConfig() if name == "events" else None
        config = engine_config(tiny("llama"), kv_transfer_config=transfer, kv_events_config=events)
        settled = not config.scheduler_config.disable_hybrid_kv_cache_manager
        found[name] = setups[-1].hybrid_cache, settled, setups[-1].shares_cache
    return found


@slow
@every_line
def test_the_plan_knows_what_a_connector_does_to_the_cache():
    found = isolated(as_planned_and_as_settled)
    assert [name for name, (planned, settled, _) in found.items() if planned != settled] == []
    assert found["NixlConnector"][0] == (LINE != "0.18")
    assert [name for name in found if found[name][2]] == ["NixlConnector", "ExampleConnector"]
