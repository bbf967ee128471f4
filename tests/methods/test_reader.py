"""What is read of block drafts and MTP heads, and what is made of it. No engine starts."""

import json
from dataclasses import replace

import pytest

from tests.methods.deployments import DRAFTS, WIDTH, block_tensors
from tests.methods.eagle import published, sparse
from tests.plan import made_up
from vllm_accel import methods
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.methods import mtp_head, reader
from vllm_accel.methods.base import DraftPlan, Pairing
from vllm_accel.methods.block import config as block
from vllm_accel.plan import planner, render, tuned
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.rocm.card import RocmCard

MI300X = RocmCard(catalog.find("mi300x"))
DFLASH, DSPARK = DRAFTS["blocks"], DRAFTS["markov"]
VECTOR = "BF16", [8]


def planned(folder, config, changes=None, target=None):
    tensors = {k: v for k, v in (block_tensors(config) | (changes or {})).items() if v}
    published.write(folder, config)
    sparse.save(folder / "model.safetensors", tensors)
    found = reader.read(str(folder))
    draft, findings = found.method.plan_draft(Pairing(found, target or made_up.model()))
    return Plan(draft=draft).finding(*findings)


def speculating(method, **fields):
    draft = made_up.model(name="draft", fields=fields)
    return made_up.speculation(method=method, draft=draft)


@pytest.mark.parametrize(
    ("config", "ids"),
    [
        ({"dflash_config": {"target_layer_ids": [9, -1, 3]}}, (10, 0, 4)),
        ({"target_layer_ids": [1, 2]}, (2, 3)),
        ({"dspark_target_layer_ids": [1, 2]}, (2, 3)),
        ({"aux_hidden_state_layer_ids": [1, 2]}, (1, 2)),
        ({"dflash_config": None, "target_layer_ids": "1"}, ()),
    ],
)
def test_each_trainers_ids_become_inputs_in_the_drafts_order(config, ids):
    assert block.layer_ids(config) == ids


def test_a_draft_that_names_no_layers_gets_z_labs():
    """Those that z-lab publishes for Qwen3-8B are outputs 1, 9, 17, 25 and 33."""
    drafted = replace(speculating("dflash", num_hidden_layers=5), target=made_up.model(depth=36))
    layers = methods.DFLASH.aux_layers(drafted, DraftPlan(dialect="z-lab"), None, False)
    assert (layers.ids, layers.guessed) == ((2, 10, 18, 26, 34), True)


@pytest.mark.parametrize(
    ("config", "tensors", "refusal"),
    [
        (DFLASH, {}, None),
        (DSPARK, {}, None),
        (DFLASH | {"dflash_config": {"target_layer_ids": [1, 9]}}, {}, "draft-mask-token"),
        (DSPARK | {"mask_token_id": 151669}, {}, "draft-mask-token"),
        (DSPARK | {"target_layer_ids": [1, 2, 3]}, {}, "draft-fc-count"),
        (DFLASH | {"hidden_size": 2560}, {}, "draft-fc-width"),
        (DFLASH, {"fc.weight": None}, "draft-fc-missing"),
        (DFLASH, {"layers.1.mlp.down_proj.weight": None}, "draft-tensors-missing"),
        (DSPARK, {"markov_head.markov_w2.weight": None}, "draft-tensors-missing"),
        (DSPARK, {"markov_head.gate_proj.weight": VECTOR}, "draft-class-missing"),
        (
            DFLASH | {"draft_vocab_size": 8},
            {"lm_head.weight": ("BF16", [8, WIDTH])},
            "draft-d2t-missing",
        ),
        (DFLASH | {"vocab_size": 151936}, {}, "draft-vocabulary-other"),
        (DFLASH | {"architectures": ["DFlashLagunaForCausalLM"]}, {"fc.weight": None}, None),
    ],
)
def test_a_block_draft_that_cannot_work_is_refused(tmp_path, config, tensors, refusal):
    found = [each.id for each in planned(tmp_path, config, tensors).findings]
    assert found[:1] == ([refusal] if refusal else [])


def test_an_undeclared_layout_is_logged_as_a_guess(tmp_path):
    guessed, declared = (
        list(render.lines(planned(tmp_path, DSPARK | each))) for each in ({}, {block.LAYOUT: False})
    )
    assert any(line.startswith("Layout:      anchor-first (a guess, ") for line in guessed)
    assert "Layout:      fill-in" in declared


@pytest.mark.parametrize(
    ("kinds", "switch", "causal"),
    [("ff", False, False), ("sf", False, None), ("ss", False, True), ("sf", True, False)],
)
def test_speculators_switch_makes_only_windowed_layers_causal(kinds, switch, causal):
    layers = [{"s": "sliding_attention", "f": "full_attention"}[each] for each in kinds]
    parsed = {block.NESTED: {"mask_token_id": 1, "causal": not switch}}
    config = {"layer_types": layers, "sliding_window_non_causal": switch}
    amended = parsed | block.amendments(config, parsed, "dflash")
    assert amended[block.NESTED].get("causal") is causal


@pytest.mark.parametrize(
    "saved", [DFLASH, DSPARK, {"speculators_model_type": "dspark", block.SPECULATORS_IDS: [1, 2]}]
)
@pytest.mark.parametrize("first", [False, True])
def test_a_corrected_config_says_what_was_measured(saved, first):
    config = block.naming(saved, (7, 0), first)
    assert (block.layer_ids(config), block.anchor_first(config, block.family(saved))) == (
        (7, 0),
        first,
    )


def test_a_dense_draft_does_not_inherit_sparse_mlas_cache_type():
    drafted = replace(speculating("dspark"), may_set_cache_dtype=True)
    sparse_mla = replace(made_up.setup(drafted), cache_dtype="fp8_ds_mla")
    assert planner.pairing(Plan(), Facts(sparse_mla, MI300X)).draft.cache_dtype == "auto"
    chosen = replace(sparse_mla, speculation=replace(drafted, cache_dtype="fp8"))
    assert planner.pairing(Plan(), Facts(chosen, MI300X)).draft.cache_dtype is None


def head_findings(folder, names, quantisation=None, kind="deepseek_mtp", others=()):
    """From the index alone: the file that it lists is empty."""
    index = {"weight_map": dict.fromkeys(names, "a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in ("a.safetensors", *others):
        (folder / file).touch()
    target = made_up.model(fields={"quantization_config": quantisation})
    draft = made_up.model("SomeMTP", fields={"model_type": kind})
    head = mtp_head.read(Folder.at("target", folder), target.depth)
    found = mtp_head.findings(head, made_up.speculation(target, method="mtp", draft=draft))
    return [(each.id, each.unconfirmed) for each in found]


BODY = ["model.layers.31.mlp.up_proj.weight", "model.layers.31.mlp.up_proj.weight_scale"]


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.32.eh_proj.weight",
        "model.language_model.layers.32.enorm.weight",
        "mtp.fc.weight",
        "model.mtp_layers.0.input_proj.weight",
        "model.mtp.layers.0.enorm.weight",
    ],
)
def test_a_head_is_found_under_each_familys_name(tmp_path, name):
    assert head_findings(tmp_path, [*BODY, name]) == []


def test_a_dropped_head_is_refused_and_a_deep_tower_is_no_head(tmp_path):
    names = [*BODY, "vision_tower.encoder.layers.40.mlp.fc1.weight"]
    assert head_findings(tmp_path, names) == [("mtp-head-missing", False)]
    assert head_findings(tmp_path, names, others=["mtp.safetensors"]) == [
        ("mtp-head-missing", True)
    ]


def test_a_head_that_is_dspark_names_that_method(tmp_path):
    names = [*BODY, "mtp.0.markov_head.markov_w1.weight"]
    assert head_findings(tmp_path, names) == [("draft-method", False)]


@pytest.mark.parametrize(
    ("config", "unconfirmed"),
    [
        ({"quant_method": "compressed-tensors", "ignore": ["lm_head", "re:.*gate$"]}, False),
        ({"quant_method": "gptq", "bits": 4}, True),
        ({"quant_method": "compressed-tensors", "ignore": ["re:^mtp.*"]}, None),
        ({"quant_method": "compressed-tensors", "ignore": ["re:.*up_proj"]}, None),
        ({"quant_method": "gptq", "dynamic": {"-:.*mtp.*": {}}}, None),
        ({"quant_method": "quark", "exclude": ["*mlp*"]}, None),
        ({"quant_method": "gptq", "modules_in_block_to_quantize": [["mlp.up_proj"]]}, None),
        ({"quant_method": "unheard-of"}, None),
    ],
)
def test_a_plain_head_in_a_quantised_target_must_be_declared(tmp_path, config, unconfirmed):
    found = head_findings(tmp_path, [*BODY, "mtp.layers.0.mlp.up_proj.weight"], config)
    assert found == ([] if unconfirmed is None else [("mtp-head-unquantised", unconfirmed)])


def test_each_method_stores_its_own_result_and_eagle3_where_it_always_did(monkeypatch):
    monkeypatch.setattr(RocmCard, "tuning_name", lambda _: "card")
    monkeypatch.setattr(RocmCard, "tuning_switches", lambda _: {})
    drafted = [made_up.speculation(method=name) for name in ("eagle3", "eagle", "mtp")]
    drafted.append(made_up.speculation(method="ngram", draft=None))
    keys = [tuned.key(made_up.setup(each), MI300X) for each in drafted]
    assert len({key.file_name for key in keys}) == len(keys)
    assert "method" not in keys[0].setup
