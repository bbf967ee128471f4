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
from vllm_accel.platforms.ascend import options, refusals, rules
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


def node(role, name="MooncakeConnectorV1", policy="fail", **extra):
    connector = {"kv_connector": name, "kv_connector_extra_config": extra}
    return flag("kv-transfer", kv_role=f"kv_{role}", kv_load_failure_policy=policy, **connector)


def multi(role, *names):
    inner = [{"kv_connector": name, "kv_role": f"kv_{role}"} for name in names]
    return node(role, "MultiConnector", connectors=inner)


def sharding(layer, size=2, **others):
    sizes = {f"{layer}_tensor_parallel_size": size}
    return f"-dp 2 {settings(finegrained_tp_config=sizes, **others)}"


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
ON, EAGER, DECODE, PREFILL = (
    {"enabled": True},
    "--enforce-eager",
    node("consumer"),
    node("producer"),
)
OFFLOADING = multi("consumer", "MooncakeConnectorV1", "PreemptOffloadConnector")
WITH_OPTIONS = [
    (DENSE, f"{settings(enable_kv_nz=True)} {DECODE}"),
    (SPARSE, f"{settings(enable_kv_nz=True)} {DECODE}"),
    (DENSE, f"{settings(**XLITE)} --block-size 128 -pp 2"),
    *((MLA, f"{sharding('oproj', **RECOMPUTE)} {rest}") for rest in (DECODE, PREFILL, OFFLOADING)),
    *((MLA, f"{sharding('oproj', **RECOMPUTE)} {OFFLOADING} {rest}") for rest in (EAGER, "-tp 2")),
    *(
        (MLA, f"{sharding(layer)} {OFFLOADING}")
        for layer in ("oproj", "embedding", "lmhead", "mlp")
    ),
    (MLA, sharding("oproj", 1)),
]
ON_A5 = []
if LINE != "0.18":
    LAYERS = ("oproj", "embedding", "lmhead", "mlp")
    WITH_OPTIONS += [
        *((DENSE, f"{sharding(layer, **RECOMPUTE)} {OFFLOADING}") for layer in LAYERS),
        (MLA, f"-tp 2 {EP} {settings(mix_placement=True, multistream_overlap_shared_expert=True)}"),
        (MLA, f"-tp 2 {EP} {settings(mix_placement=True)}"),
        *((family, node("consumer", policy="recompute")) for family in ("Qwen3-Next", DENSE)),
    ]
if LINE == "0.23":
    WITH_OPTIONS += [
        *((DENSE, f"{settings(profiling_chunk_config=ON)} -pp {size}") for size in (1, 2)),
        *((DENSE, f"{settings(enable_reduce_sample=True)} {role}") for role in (PREFILL, DECODE)),
        (MLA, sharding("lmhead", enable_reduce_sample=True)),
    ]
if LINE == "0.35":
    KVPP, SHORT = settings(enable_kvpp=True), settings(short_request_first_config=ON)
    DYNTRA = settings(scheduler_config={"dyntra_lb_config": ON})
    SPARSE_OFFLOAD, EPLB = settings(sparse_kv_offload_config=ON), f"-tp 2 {EP} --enable-eplb"
    EXPERTS = settings(expert_offload_config=ON | {"num_device_experts": 16})
    STATIC = {"mode": "static", "expert_placement_path": "placement.json"}
    ARGMAX = speculating("mtp", use_local_argmax_reduction=True)
    WITH_OPTIONS += [
        (MLA, multi("both", "MooncakeConnectorV1")),
        (MLA, settings(enable_kv_nz="false")),
        *((DENSE, f"{SHORT} {rest}") for rest in ("", DECODE, "--scheduling-policy priority")),
        *((MOE, f"{DYNTRA} {rest}") for rest in (DECODE, f"-dp 2 {DECODE}", f"-dp 2 {PREFILL}")),
        *((MLA, f"{sharding(layer, **RECOMPUTE)} {OFFLOADING} -pp 2") for layer in LAYERS),
        (MLA, sharding("shared_expert")),
        (MLA, f"{sharding('lmhead')} -tp 2 --enable-batch-sharded-sampling"),
        (MLA, f"{sharding('lmhead')} {ARGMAX}"),
        (DENSE, KVPP),
        (DENSE, f"{KVPP} -tp 2 {EAGER}"),
        (MLA, f"{KVPP} -tp 2"),
        (MLA, f"{KVPP} -tp 2 -cc.cudagraph_mode=PIECEWISE"),
        *(
            (MLA, f"{KVPP} -tp 2 {EAGER} {rest}")
            for rest in ("", DCP, PREFILL, multi("producer", "MooncakeConnectorV2"))
        ),
        (MLA, f"{KVPP} -tp 2 {EAGER} {node('consumer', 'MooncakeConnectorV2')}"),
        *((MOE, f"{EPLB} {rest}") for rest in ("", "--cpu-offload-gb 1", "--offload-group-size 4")),
        (MOE, f"{EPLB} {settings(eplb_config=STATIC)}"),
        (MOE, f"{EPLB} {settings(eplb_config={'mode': 'static'})}"),
        (MOE, settings(eplb_config=STATIC)),
        *(("DeepSeek-V4.1", rest) for rest in ("", "--load-format pt", f"-tp 2 {DCP}")),
        (MLA, f"{SPARSE_OFFLOAD} {DECODE}"),
        *(
            (SPARSE, f"{SPARSE_OFFLOAD} {rest}")
            for rest in ("", DECODE, OFFLOADING, f"{DECODE} -pp 2")
        ),
        (MOE, f"{EXPERTS} {EAGER}"),
        (MLA, speculating("mtp", rejection_sample_method="fly", fly_window_size=1, tokens=2)),
        (MLA, f"{MTP} --use-fp64-gumbel"),
    ]
    ON_A5 = [
        (SPARSE, f"{SPARSE_OFFLOAD} {DECODE}"),
        (MOE, EXPERTS),
        *(
            (MOE, f"{EXPERTS} {EAGER} {rest}")
            for rest in ("", "-tp 2", DECODE, NGRAM, "--enable-lora", "--load-format dummy")
        ),
    ]
CASES = {"A2": ON_A2, "310P": ON_310P, "A3": WITH_OPTIONS, "A5": ON_A5}
IN_SURVEYS = [
    pytest.param(chip, marks=pytest.mark.survey) for chip in ("310P", "A5") if CASES[chip]
]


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


@pytest.mark.parametrize("chip", ["A2", "A3", *IN_SURVEYS])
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
        for chip in filter(CASES.get, CASES)
        for report in verdicts(chip)[0].values()
        for problem in report.problems
    )
    applied = [rule for rule in (*refusals.RULES, *options.RULES) if vllm_release() in rule.vllm]
    assert [rule.meaning for rule in applied if rule.meaning.removesuffix(".") not in said] == []


def speculators_without_a_port():
    from vllm.v1.worker.gpu.spec_decode.xpress.speculator import XPressSpeculator
    from vllm_ascend.worker.v2.spec_decode import _UPSTREAM_TO_ASCEND_SPECULATOR as ported

    names = {XPressSpeculator.__name__, "LiLiCorrSpeculator", *rules.WITHOUT_A_PORT}
    return names - {path.rpartition(".")[2] for path in ported}


@pytest.mark.survey
@pytest.mark.skipif(LINE != "0.35", reason="only it has speculator classes")
def test_the_vendor_lacks_the_speculators_that_are_listed():
    assert on_ascend(speculators_without_a_port) == set(rules.WITHOUT_A_PORT)
