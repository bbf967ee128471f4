"""Our platform beside the real vllm-ascend and torch_npu."""

import importlib
import json
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.methods.eagle import published
from tests.patches.configs import engine_config, patch_states
from tests.platforms import recipes
from tests.simulated import cases
from tests.simulated.ascend import CHIPS, on_ascend
from tests.simulated.cases import Case, platform_name, run_cases, run_on_stock
from tests.simulated.machine import once
from tests.support import drafts
from tests.support.generated import assert_generated, markdown_table
from tests.support.line import LINE
from tests.support.targets import VOCABULARY, WIDTH, Target, tiny
from vllm_accel.platforms import catalog

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

OURS = "vllm_accel.platforms.ascend.platform.AscendPlatform"
DENSE, MLA, SPARSE = "AscendAttentionBackend", "AscendMLABackend", "AscendSFABackend"
TARGET, DRAFT, OLD = (
    "VLLM_ACCEL_ATTENTION_BACKEND",
    "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND",
    "VLLM_ATTENTION_BACKEND",
)
HALF = {"dtype": "float16"}
OTHER_ROPE = {"rope_theta": 50000.0}

KINDS = {
    "dense": Case(args=HALF),
    "MLA": Case("mla", args=HALF),
    "sparse": Case("mla", args=HALF, layer={"use_sparse": True}),
}
MLA_DRAFT = {"an MLA draft": Case("mla", "mla", shape=OTHER_ROPE, draft_shape=OTHER_ROPE)}
UNHARMED = {
    "plain": Case(draft=None),
    "plain MLA": Case("mla", None),
    "a block size that the vendor corrects": Case(args={"block_size": 16}),
    "a flag that the vendor ignores": Case(draft=None, args={"attention_backend": "TRITON_ATTN"}),
    "fifteen tokens": Case(tokens=15),
    "a dense draft with its own RoPE": Case("mla", draft_shape=OTHER_ROPE),
    **({} if LINE == "0.18" else MLA_DRAFT),
    **recipes.ON_ASCEND,
}
CASES = {
    **MLA_DRAFT,
    **UNHARMED,
    "sixteen tokens": Case(tokens=16),
    "sixteen n-grams": Case(
        draft=None, tokens=16, speculative={"method": "ngram", "prompt_lookup_max": 3}
    ),
    "sixteen, reported": Case(tokens=16, env={"VLLM_ACCEL_MODE": "report"}),
    "an MLA draft with its own RoPE": Case("mla", "mla", draft_shape=OTHER_ROPE),
    "named": Case("mla", env={TARGET: " ascend_mla ", DRAFT: "Ascend"}),
    "misspelt": Case(env={TARGET: "ASCNED"}),
    "unfit": Case(env={TARGET: "ASCEND_MLA"}),
    "unfit draft": Case(env={DRAFT: "ASCEND_SFA"}),
    "ours": Case(env={TARGET: "ACCEL_VERIFY"}),
    "old": Case(env={OLD: "TRITON_ATTN"}),
}
if LINE == "0.35":
    CASES |= {
        "flag": Case(args={"attention_backend": "ASCEND"}, env={TARGET: "ASCEND_MLA"}),
        "schedule": Case(
            speculative={"num_speculative_tokens_per_batch_size": [[1, 8, 3], [9, 32, 0]]},
            args=recipes.graphs(),
        ),
    }
MORE = {
    "A2": CASES,
    "310P": {"bfloat16": Case(), "MLA draft": Case(draft="mla", args=HALF)},
    "A5": {
        "Qwen3": Case(shape=recipes.QWEN3),
        "Qwen3, named": Case(shape=recipes.QWEN3, env={TARGET: "ASCEND"}),
    },
}
# Each chip needs a process, so each also finds the plugins in another way:
# whether ours comes first, and VLLM_PLUGINS.
DISCOVERY = {
    "A2": (True, None),
    "310P": (False, None),
    "A3": (True, "accel"),
    "A5": (False, "ascend,accel"),
    "A6": (True, None),
}
ROTATION = torch.eye(WIDTH).roll(1, dims=0)
RUNNER = "vllm_ascend.worker.model_runner_v1"


def flag_in_the_engine_core(case):
    """The engine core runs the config's checks again, and vllm-ascend's clear the flag."""
    with tempfile.TemporaryDirectory() as folder, cases.as_a_new_process({}):
        config = cases.engine_config(case, Path(folder))
        config.__post_init__()
    return getattr(config.attention_config.backend, "name", None)


def examine(chip, ours_first):
    from importlib import metadata

    discover = metadata.entry_points

    def in_order(**query):
        found = discover(**query)
        if query.get("group") != "vllm.platform_plugins":
            return found
        return sorted(found, key=lambda entry: (entry.name == "accel") != ours_first)

    metadata.entry_points = in_order
    found = run_cases(KINDS | MORE.get(chip, {}))
    if "flag" in found:
        found["flag in the core"] = flag_in_the_engine_core(CASES["flag"])
    from vllm.platforms import current_platform

    return found | {"platform": (platform_name(), current_platform.device_type)}


def outcomes(chip="A2"):
    return examined_once(chip)


@once
def examined_once(chip):
    ours_first, allowed = DISCOVERY[chip]
    env = {"VLLM_PLUGINS": allowed} if allowed else {}
    return on_ascend(examine, chip, ours_first, chip=chip, env=env)


@pytest.fixture(scope="module")
def stock():
    return on_ascend(run_on_stock, KINDS | UNHARMED)


def head_after_sharing(config, has_a_head):
    """Whose head the draft has after the vendor's proposer has shared what it shares."""
    from vllm_ascend.spec_decode.eagle_proposer import AscendEagleProposer

    proposer = object.__new__(AscendEagleProposer)
    draft = SimpleNamespace(lm_head="its own", has_own_lm_head=has_a_head)
    vars(proposer).update(vllm_config=config, method="eagle3", model=draft, use_cuda_graph=False)
    proposer.speculative_config = config.speculative_config
    proposer._maybe_share_lm_head(SimpleNamespace(lm_head="the target's"))
    return proposer.model.lm_head


def flashcomm_while_calibrating(target):
    from vllm import EngineArgs
    from vllm_ascend import utils

    from vllm_accel.tools.calibrate.session import for_measuring

    switches = {
        "enable_flashcomm1": True,
        "enable_shared_expert_dp": True,
        "enable_cpu_binding": True,
    }
    arguments = EngineArgs(str(target.path), additional_config=switches)
    with (
        mock.patch.dict(os.environ, recipes.FLASH_COMM),
        mock.patch.object(utils, "_ENABLE_SP", None),
    ):
        left = for_measuring(arguments, {}, 128, 1).additional_config
        on = utils.enable_sp(
            SimpleNamespace(additional_config=left), left["enable_shared_expert_dp"]
        )
    return on, left["enable_cpu_binding"]


def vendors_chips():
    from vllm_ascend.device import hardware

    names = [*hardware._SOC_VERSION_TO_DEVICE_TYPE, "ascend950", "ascend960"]
    found = {name: hardware.device_type_from_soc_version(name).name.lstrip("_") for name in names}
    assert set(found.values()) == {each.name.lstrip("_") for each in hardware.AscendDeviceType}
    return found


def work(tiny_llama, rotated, rotated_draft):
    from tests.simulated import ascend_worker

    with tempfile.TemporaryDirectory() as folder:
        quarot = engine_config(rotated, rotated_draft, enforce_eager=True, **HALF)
        dense = cases.engine_config(Case(args=HALF | {"enforce_eager": True}), Path(folder))
        whole = {"draft_vocab_size": VOCABULARY}, {"d2t": None, "t2d": None, "lm_head.weight": None}
        headless = {"model": published.plain(Path(folder, "headless"), *whole)}
        sharing = [
            engine_config(tiny_llama, rotated_draft | each, enforce_eager=True, **HALF)
            for each in ({}, headless)
        ]
        ascend_worker.start_worker(dense)
        if find_spec(RUNNER):
            importlib.import_module(RUNNER)
        return SimpleNamespace(
            projection=ascend_worker.loaded_projection(quarot, ROTATION),
            heads=LINE != "0.35" and list(map(head_after_sharing, sharing, [True, False])),
            flashcomm=LINE != "0.35" and flashcomm_while_calibrating(tiny_llama),
            socs=LINE == "0.35" and vendors_chips(),
            patches=patch_states(),
        )


@pytest.fixture(scope="module")
def stock_draft(tmp_path_factory):
    return drafts.draft(tmp_path_factory.mktemp("draft"), tiny("llama"))


@pytest.fixture(scope="module")
def worker(tmp_path_factory, stock_draft):
    folder = shutil.copytree(tiny("llama").path, tmp_path_factory.mktemp("rotated") / "llama")
    (folder / "quant_model_description.json").write_text(json.dumps(recipes.ROTATION))
    return on_ascend(work, tiny("llama"), Target("llama", folder), stock_draft.speculative_config())


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: str(DISCOVERY[chip]))
def test_ours_is_the_active_platform(chip):
    assert outcomes(chip)["platform"] == (OURS, "npu")


@pytest.mark.skipif(LINE != "0.35", reason="this comes before any of the vendor's code")
@pytest.mark.parametrize("variable", ["VLLM_ACCEL_MODE", "VLLM_ACCEL_PLATFORM"])
def test_off_leaves_the_vendors_platform(variable):
    assert on_ascend(platform_name, env={variable: "off"}) == "vllm_ascend.platform.NPUPlatform"


@pytest.mark.parametrize("name", KINDS | UNHARMED)
def test_what_works_on_stock_is_unchanged(name, stock):
    ours, theirs = outcomes()[name], stock[name]
    assert ours.error is theirs.error is None
    assert ours.backends == theirs.backends
    assert not ours.config.items() ^ theirs.config.items()
    assert ours.compile_key == theirs.compile_key
    # Two of the published recipes choose graph sizes that leave their largest batches without one.
    assert [
        each for each in ours.warnings if "run outside the graphs" not in each
    ] == theirs.warnings


def test_the_default_is_the_vendors_and_is_logged():
    found = {kind: outcomes()[kind].backends for kind in KINDS}
    assert found == {"dense": (DENSE, DENSE), "MLA": (MLA, DENSE), "sparse": (SPARSE, DENSE)}
    assert outcomes()["plain"].log == [
        "INFO: Using ASCEND for the target's dense attention: "
        "it is the default on Ascend A2 (910B, 910B4, 910B4-1)."
    ]


@pytest.mark.parametrize(
    ("chip", "name", "words"),
    [
        ("A2", "sixteen tokens", ["is 16", "15 or fewer"]),
        ("A2", "sixteen n-grams", ["is 16"]),
        ("310P", "bfloat16", ["target and the draft", "--dtype float16"]),
        ("310P", "MLA", ["The target uses MLA"]),
        ("310P", "MLA draft", ["The draft uses MLA"]),
        *([("A2", "an MLA draft", ["first request", "vllm-ascend 0.23"])] * (LINE == "0.18")),
        ("A2", "misspelt", [TARGET, "Did you mean ASCEND?", "would work: ASCEND."]),
        ("A2", "unfit", ["cannot serve the target", "would work: ASCEND."]),
        ("A2", "unfit draft", [DRAFT, "cannot serve the draft"]),
        ("A2", "ours", ["no attention backend for Ascend A2"]),
    ],
)
def test_refused_at_configuration_time(chip, name, words):
    outcome = outcomes(chip)[name]
    assert outcome.failed_in == "config"
    assert all(word in outcome.error for word in words), outcome.error


def test_report_mode_only_says_that_it_would_refuse():
    outcome = outcomes()["sixteen, reported"]
    assert outcome.backends == (DENSE, DENSE)
    assert "Would refuse to start: num_speculative_tokens is 16" in outcome.warnings[0]


def test_the_variables_are_honoured():
    named, old = outcomes()["named"], outcomes()["old"]
    assert named.backends == (MLA, DENSE)
    assert [why for _, why in named.told.values()] == [f"{TARGET} names it", f"{DRAFT} names it"]
    assert old.backends == (DENSE, DENSE)
    (warning,) = old.warnings
    assert f"{OLD} names 'TRITON_ATTN'" in warning


@pytest.mark.skipif(LINE != "0.35", reason="earlier releases have one dense backend, and no names")
def test_the_user_can_choose_among_the_vendors_backends():
    assert outcomes("A5")["Qwen3"].target == "AscendFlashAttentionBackend"
    assert outcomes("A5")["Qwen3, named"].target == DENSE
    assert "--attention-backend names it" in outcomes()["flag"].log[0]
    assert outcomes()["flag in the core"] == "ASCEND"


@pytest.mark.skipif(LINE != "0.35", reason="earlier releases have no such table")
def test_a_varying_draft_length_under_full_graphs_draws_a_warning():
    assert "can miss their captured graphs" in outcomes()["schedule"].warnings[0]


@pytest.mark.skipif(LINE == "0.18", reason="it cannot draft with MLA")
def test_mla_layers_that_would_share_a_wrong_rotary_table_draw_a_warning():
    outcome = outcomes()["an MLA draft with its own RoPE"]
    assert outcome.backends == (MLA, MLA)
    (warning,) = outcome.warnings
    assert "one rotary table for all MLA layers" in warning


def test_the_vendor_rotates_the_draft_of_a_quarot_target_once(worker, stock_draft):
    saved = load_file(stock_draft.path / "model.safetensors")["fc.weight"]
    rotated = saved @ torch.block_diag(*[ROTATION] * 3)
    torch.testing.assert_close(torch.tensor(worker.projection).half(), rotated.half())


@pytest.mark.skipif(LINE == "0.35", reason="it uses vLLM's own loader of drafts")
def test_only_a_draft_without_a_head_gets_the_targets(worker):
    assert worker.heads == ["its own", "the target's"]


@pytest.mark.skipif(LINE == "0.35", reason="it reads the same switches elsewhere")
def test_calibrate_measures_without_flashcomm(worker):
    assert worker.flashcomm == (False, True)


@pytest.mark.skipif(LINE != "0.35", reason="it has the longest list")
def test_the_catalog_has_each_of_the_vendors_chips(worker):
    assert {name: catalog.find(name).arch for name in worker.socs} == worker.socs


def test_the_workers_patches_displace_none_of_ours(worker):
    assert not {"declined", "displaced"} & set(worker.patches.values()), worker.patches
    expected = {"0.18": "applied", "0.23": "not needed", "0.35": "waiting"}[LINE]
    assert worker.patches["ascend-aux-layers"] == expected


def test_generated_table():
    def cell(outcome):
        return "refused" if outcome.error else outcome.told["target"][0]

    rows = [[chip, *(cell(outcomes(chip)[kind]) for kind in KINDS)] for chip in CHIPS]
    table = markdown_table(["Chip", *(f"{kind} target" for kind in KINDS)], rows)
    assert_generated(f"tests/platforms/choices/ascend-{LINE}.md", table)
