"""What earlier releases offered. Entries may be added here, and none may leave."""

import re
from dataclasses import fields
from importlib.metadata import distribution

import pytest

from tests.support.generated import ROOT
from vllm_accel import settings
from vllm_accel.cli.main import main
from vllm_accel.methods.aux_layers import AuxLayers
from vllm_accel.patching.registry import registry
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import own_backends
from vllm_accel.runtime.watch.verdict import Verdict
from vllm_accel.selection.ranking import Choice
from vllm_accel.tools.calibrate.search import ScoredLayers
from vllm_accel.tools.check.report import Capacity, Memory, Report, Usable
from vllm_accel.tools.doctor import examine
from vllm_accel.tools.tune.listing import Listed
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Setting

FLAGS = {
    "demo": "--prompt --max-tokens --json --ngram --edit",
    "doctor": "--json --strict",
    "check": "--draft --device --json --device-memory --request-len",
    "calibrate": "--draft --prompts --json --output",
    "tune": "--draft --prompts --json --draft-lengths --concurrency --input-len --timeout"
    " --methods --temperature --turns --no-tiles",
    "results": "--draft --json",
    "selftest": "--output --only --eager --timeout --json",
}
PATCHES = """acceptance-watch ascend-aux-layers ascend-draft-head ascend-draft-rope
    ascend-draft-rotation ascend-shared-experts aux-capture aux-layers aux-pipeline
    compile-cache-key config-guard draft-activation draft-backend draft-reader draft-tensor-names
    draft-without-aux eagle3-allow-list llama-draft-eagle31 longcat-ngram-history minimax-m2-draft
    minimax-m2-target mla-draft-eagle31 mla-draft-rope triton-mla-graphs whole-vocabulary-map
    aiter-mla-verify triton-mla-lengths draft-lookup draft-window lookup-stats"""
VARIABLES = """VLLM_ACCEL_MODE VLLM_ACCEL_PLATFORM VLLM_ACCEL_ATTENTION_BACKEND
    VLLM_ACCEL_DRAFT_ATTENTION_BACKEND VLLM_ATTENTION_BACKEND VLLM_ACCEL_AUX_LAYERS
    VLLM_ACCEL_DISABLE_PATCHES VLLM_ACCEL_TUNING_DIR VLLM_ACCEL_DRAFT_LOOKUP
    VLLM_ACCEL_DRAFT_WINDOW VLLM_ACCEL_DRAFT_LENGTH"""
METRICS = """draft_verdict acceptance_length break_even plan_info proposals proposed_tokens
    accepted_first_tokens accepted_tokens speed_up decode_steps"""


def lost(released, now):
    return set(released.split()) - set(now)


@pytest.mark.parametrize("command", FLAGS)
def test_commands_and_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert not lost(FLAGS[command], re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_names():
    package = distribution("vllm-accel")
    assert not lost(PATCHES, (patch.name for patch in registry().patches))
    assert not lost(
        "ACCEL_VERIFY ACCEL_MLA HOST_ATTN HOST_MLA", own_backends.TRITON | own_backends.HOST
    )
    assert not lost("host plot", package.metadata.get_all("Provides-Extra"))
    groups = [each.group for each in package.entry_points if each.name == "accel"]
    assert not lost("vllm.platform_plugins vllm.general_plugins", groups)


def test_variables():
    assert not lost(VARIABLES, (variable.name for variable in settings.VARIABLES))
    assert not lost("on report off", settings.MODE.values)
    assert not lost("auto ascend rocm host off", settings.PLATFORM.values)


def test_the_metric():
    assert not lost("unknown healthy under_break_even collapsed", (v.value for v in Verdict))
    source = (ROOT / "vllm_accel/runtime/watch/metrics.py").read_text()
    assert not lost(METRICS, re.findall(r'"vllm:accel_(\w+)"', source))


def test_the_keys_of_check():
    plan = Plan(aux_layers=AuxLayers((1,)), backends={"target": Choice("A")})
    found = Report(plan, Memory(1, 1, 1, 1, 1, "config", True), "").as_json()
    top = "device vllm dialect aux_layers backends patches memory notes problems command"
    assert not lost(f"{top} findings method layout lookup draft_window", found)
    assert not lost("capacity methods mtp_head unchecked", found)
    assert not lost("ids reason guessed", found["aux_layers"])
    assert not lost("name reason passed_over", found["backends"]["target"])
    memory = "weights_gib kv_cache_gib reserve_gib available_gib tokens basis fits"
    assert not lost(memory, found["memory"])


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        (examine.Report, "device pinned_set components patches notes problems repair"),
        (examine.Component, "name installed pinned ok"),
        (
            ScoredLayers,
            "aux_layers origin cross_entropy acceptance acceptance_margin tied_with_best",
        ),
        (Setting, "backend draft_length draft_backend lookup window auto sampled"),
        (Row, "dropped acceptance_length tokens_per_second speed_up break_even margin schedule"),
        (Capacity, "request_tokens kv_cache_tokens requests kv_cache_tokens_without_draft"),
        (Capacity, "requests_without_draft draft_weights_gib state_mib"),
        (Usable, "method usable reason backend"),
        (Listed, "file used why written result"),
    ],
)
def test_the_keys_of_the_other_commands(record, keys):
    assert not lost(keys, (each.name for each in fields(record)))
