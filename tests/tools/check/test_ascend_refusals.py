"""For an absent card, `check` refuses exactly what vllm-ascend's own code refuses."""

import json
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.simulated.ascend import on_ascend
from tests.simulated.machine import once
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.tools.check import published
from vllm_accel.platforms.ascend.refusals import RULES
from vllm_accel.tools import pasted

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
DENSE, MOE, MLA, SPARSE = "Qwen3", "Qwen3-30B-A3B", "DeepSeek-V3", "DeepSeek-V3.2"
FLASHCOMM, BALANCE = "VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "VLLM_ASCEND_BALANCE_SCHEDULING=1"
EP, PCP, DCP = "--enable-expert-parallel", "-pcp 2", "-dcp 2"
FULL = """--compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'"""
XLITE = {"xlite_graph_config": {"enabled": True}}


def flag(name, **fields):
    return f"--{name}-config {shlex.quote(json.dumps(fields))}"


def speculating(method, tokens=1, **others):
    return flag("speculative", method=method, num_speculative_tokens=tokens, **others)


def settings(**fields):
    return flag("additional", **fields)


def node(role, **extra):
    connector = {"kv_connector": "MooncakeConnectorV1", "kv_connector_extra_config": extra}
    return flag("kv-transfer", kv_role=f"kv_{role}", **connector)


def sizes(prefill, decode, **others):
    return {"prefill": {"tp_size": prefill, **others}, "decode": {"tp_size": decode}}


MTP, NGRAM = speculating("mtp"), speculating("ngram", prompt_lookup_max=3)
RECOMPUTE = {"recompute_scheduler_enable": True}
UNPADDED = {"disable_padded_drafter_batch": True}
# The family, the flags and any variables. Each is next to one on the other side of a rule.
ON_A2 = [
    (MLA, MTP),
    (MLA, f"{MTP} -pp 2"),
    (MLA, f"{MTP} -pp 2 {node('consumer')}"),
    (MLA, f"{MTP} -pp 2 {node('producer')}"),
    (DENSE, speculating("ngram_gpu", prompt_lookup_max=3)),
    (MLA, f"{speculating('mtp', **UNPADDED)} {FULL}"),
    (MLA, f"{speculating('mtp', enforce_eager=True, **UNPADDED)} {FULL}"),
    (MLA, f"{speculating('mtp', **UNPADDED)} --enforce-eager"),
    (MLA, f"{MTP} {settings(**XLITE)} --block-size 128"),
    (MLA, f"{speculating('mtp', 2)} {settings(**XLITE)} --block-size 128"),
    (DENSE, f"{NGRAM} {settings(**XLITE)} --block-size 128"),
    (DENSE, f"{settings(**XLITE)} --block-size 128"),
    (MLA, f"{NGRAM} {PCP}"),
    (MLA, f"{MTP} {PCP}"),
    (MLA, f"{PCP} -dp 2 {EP}"),
    (DENSE, f"-tp 8 {DCP}"),
    (MLA, f"-tp 4 {DCP}"),
    (SPARSE, f"-tp 4 {DCP}"),
    (SPARSE, f"-tp 2 {DCP}"),
    (MLA, f"-tp 2 {DCP} {node('producer')}"),
    (MLA, f"-tp 2 {DCP} {node('producer')} --cp-kv-cache-interleave-size 128"),
    (MLA, f"-tp 2 {node('consumer', **sizes(4, 2))}"),
    (MLA, f"-tp 2 {node('producer', **sizes(4, 2))}"),
    (MLA, f"-tp 4 {node('producer', **sizes(4, 2, dp_size=2))}"),
    (MLA, f"-tp 2 {node('producer', **sizes(2, 4))}"),
    (DENSE, f"-tp 2 {node('producer', **sizes(2, 4))}"),
    (MLA, node("both")),
    (MLA, settings(**RECOMPUTE)),
    (MLA, settings(scheduler_config=RECOMPUTE)),
    (MLA, f"{settings(**RECOMPUTE)} {node('producer')}"),
    (MLA, f"{settings(**RECOMPUTE)} {node('consumer')}"),
    (MLA, f"{settings(enable_balance_scheduling=True)} {node('consumer')}"),
    (MLA, node("consumer"), BALANCE),
    (MLA, "", BALANCE),
    (MLA, settings(enable_kv_nz=True)),
    (MLA, f"{settings(enable_kv_nz=True)} {node('consumer')}"),
    (SPARSE, f"{settings(layer_sharding=['o_proj'])} {node('consumer')}"),
    (SPARSE, f"{settings(layer_sharding=['o_proj'])} {node('producer')}"),
    (DENSE, settings(enable_cpu_bindings=True)),
    (DENSE, settings(enable_cpu_binding=True, refresh=True)),
    (DENSE, "", FLASHCOMM),
    (DENSE, "-tp 2", FLASHCOMM),
    (MOE, "-tp 2", FLASHCOMM),
    (MOE, f"-tp 2 {EP}", FLASHCOMM),
    (MOE, f"-tp 2 {settings(enable_flashcomm1=True)}"),
    (MLA, f"-dp 2 {EP} {settings(finegrained_tp_config={'lmhead_tensor_parallel_size': 4})}"),
    (MLA, f"-dp 4 {EP} {settings(finegrained_tp_config={'lmhead_tensor_parallel_size': 4})}"),
    (DENSE, "--kv-cache-dtype fp8"),
]
if LINE != "0.18":
    ON_A2 += [(name, "-tp 16") for name in ("DeepSeek-V4", "DeepSeek-V4-Pro")]
    ON_A2 += [(DENSE, speculating("custom_class", model="a_module.AClass"))] * (LINE == "0.23")
if LINE == "0.35":
    ADAPTIVE = speculating("dspark", 5, enable_adaptive_verification=True)
    ON_A2 += [("DeepSeek-V4", f"{ADAPTIVE} {others}") for others in ("", PCP)]
ON_310P = [
    (family, f"--dtype float16 {flags}")
    for family, flags in [
        (DENSE, "-tp 2"),
        (DENSE, "-pp 2"),
        (MOE, "-dp 2"),
        (MOE, f"-tp 2 {EP}"),
        (DENSE, NGRAM),
        ("Qwen3.5", MTP),
        (DENSE, node("producer")),
    ]
]
CASES = {"A2": ON_A2, "310P": ON_310P}


def command(_, flags, variables=""):
    return pasted.read([f"{variables} vllm serve model --max-model-len 4096 {flags}"])


def checked(root, chip):
    return {case: published.checked(root, case[0], command(*case), chip) for case in CASES[chip]}


@once
def verdicts(chip):
    with TemporaryDirectory() as folder:
        root = Path(folder)
        commands = {c: published.with_small_models(root, c[0], command(*c)) for c in CASES[chip]}
        theirs = on_ascend(published.vendors_refusals, commands, chip=chip)
        return isolated(checked, root, chip), theirs


@pytest.mark.parametrize("chip", ["A2", pytest.param("310P", marks=pytest.mark.survey)])
def test_check_refuses_exactly_what_the_vendor_refuses(chip):
    ours, theirs = verdicts(chip)
    differing = {
        case: (getattr(report, "problems", report.err), theirs[case])
        for case, report in ours.items()
        if report.status != int(bool(theirs[case]))
    }
    assert not differing, "\n".join(f"{case}: {both}" for case, both in differing.items())


@pytest.mark.survey
def test_each_rule_of_this_release_is_tried():
    from vllm_accel.compat.version import vllm_release

    said = " ".join(
        problem
        for chip in CASES
        for report in verdicts(chip)[0].values()
        for problem in report.problems
    )
    rules = [rule for rule in RULES if vllm_release() in rule.vllm]
    assert [rule.meaning for rule in rules if rule.meaning.removesuffix(".") not in said] == []
