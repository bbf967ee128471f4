"""What a ROCm worker would fail on is named from the configs, as vLLM's own code confirms."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.patches.configs import refusal
from tests.plan import made_up
from tests.simulated import cases
from tests.simulated.cases import Case
from tests.simulated.machine import once
from tests.simulated.rocm import PINNED_AITER, on_rocm
from tests.support.line import LINE
from vllm_accel.compat.configs import Parallel
from vllm_accel.compat.version import vllm_release
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.rocm import card

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
AITER, REPORT = {"VLLM_ROCM_USE_AITER": "1"}, {"VLLM_ACCEL_MODE": "report"}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
NIXL = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}}
ELASTIC = {"enable_expert_parallel": True, "enable_eplb": True, "enable_elastic_ep": True}
DECODE_ONLY = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
SPARSE = {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}


def mtp(shape=None, env=None, speculative=None, **args):
    shape, speculative = {"num_nextn_predict_layers": 1, **(shape or {})}, speculative or {}
    args["load_format"] = "dummy"
    return Case("mla", None, 1, args, {"method": "mtp", **speculative}, env or {}, shape)


def described(kind):
    return Case(draft=None, files={"quant_model_description.json": {"lm_head.weight": kind}})


CASES = {
    "ModelSlim": described("W8A8_DYNAMIC"),
    "ModelSlim, unquantised": described("FLOAT"),
    "AITER off": mtp(),
    "AITER on": mtp(env=AITER),
    "interleaved": mtp(**DCP, cp_kv_cache_interleave_size=16),
    "not interleaved": mtp(**DCP, **NIXL, cp_kv_cache_interleave_size=1),
    "NIXL": mtp(**DCP, **NIXL),
    "elastic": mtp(**ELASTIC, tensor_parallel_size=2, eplb_config={"use_async": False}),
    "sparse": mtp(SPARSE, AITER, **DECODE_ONLY),
}
if LINE >= "0.35":
    CASES["elastic, as advised"] = replace(
        CASES["elastic"], speculative={"method": "mtp", "draft_enable_eplb": False}
    )
if LINE == "0.23":
    packed = Case(args={"kv_cache_dtype": "turboquant_k8v4"}, env={"VLLM_USE_V2_MODEL_RUNNER": "0"})
    CASES |= {"TurboQuant": packed, "TurboQuant, one token": replace(packed, tokens=1)}


def check_context_parallelism(config):
    """Return what vLLM's worker says of each ROCm backend that could serve an MLA layer."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.worker import cp_utils

    if LINE >= "0.35":
        config.adjust_dcp_kv_cache_interleave_size([SimpleNamespace(block_size=16)])
    said = []
    for name in ("TRITON_MLA", "ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA", "ROCM_AITER_MLA_SPARSE"):
        impl = object.__new__(AttentionBackendEnum[name].get_class().get_impl_cls())
        layers = {name: SimpleNamespace(impl=impl)}
        with mock.patch.object(cp_utils, "get_layers_from_vllm_config", return_value=layers):
            said.append(str(refusal(cp_utils.check_attention_cp_compatibility, config)))
    return {"cp_kv_cache_interleave_size" in each for each in said}


def sparse_mla_has_graphs(_):
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    builder = AttentionBackendEnum.ROCM_AITER_MLA_SPARSE.get_class().get_builder_cls()
    return builder._cudagraph_support.name in ("UNIFORM_BATCH", "ALWAYS")


def proposer_takes_turboquant(config):
    import torch
    from vllm.v1.attention.backends.turboquant_attn import TurboQuantMetadata
    from vllm.v1.spec_decode import llm_base_proposer

    with mock.patch.object(llm_base_proposer, "is_pin_memory_available", return_value=False):
        proposer = llm_base_proposer.SpecDecodeBaseProposer(config, torch.device("cpu"), True)
    return issubclass(TurboQuantMetadata, proposer.allowed_attn_types)


PROBES = {
    **dict.fromkeys(["interleaved", "not interleaved", "NIXL"], check_context_parallelism),
    "sparse": sparse_mla_has_graphs,
    "TurboQuant": proposer_takes_turboquant,
}


def examine():
    """For each case: the ids of the findings, the messages, and what its probe of vLLM found."""
    from vllm_accel.plan.apply import plan_of

    cases.inspect_models_in_process()
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, case in CASES.items():
            with cases.as_a_new_process(case.env), mock.patch.dict("os.environ", REPORT):
                config = cases.engine_config(case, Path(folder))
                said = {each.id: each for each in plan_of(config).findings}
                found[name] = said, PROBES.get(name, lambda _: None)(config)
    if LINE >= "0.35":
        from vllm.v1.attention.backends.mla.rocm_aiter_mla import AiterMLAHelper

        found["two tokens"] = [
            AiterMLAHelper.has_fp8_non_causal_qlen2_kernel(n) for n in (8, 16, 32)
        ]
    return found


@once
def outcomes():
    return on_rocm(examine, aiter=PINNED_AITER)


def refuses(name, finding):
    found = outcomes()[name][0].get(finding)
    return bool(found and found.severity == "refusal" and not found.unconfirmed)


def test_a_checkpoint_that_was_quantised_for_ascend_is_refused():
    assert refuses("ModelSlim", "rocm-modelslim")
    assert not refuses("ModelSlim, unquantised", "rocm-modelslim")


def test_an_mla_target_is_told_of_aiter():
    assert "VLLM_ROCM_USE_AITER=1" in outcomes()["AITER off"][0]["rocm-aiter-off"].message
    assert "rocm-aiter-off" not in outcomes()["AITER on"][0]


@pytest.mark.parametrize(
    ("name", "fails"), [("interleaved", True), ("not interleaved", False), ("NIXL", LINE >= "0.35")]
)
def test_an_interleaved_cache_is_refused_where_the_worker_would_refuse_it(name, fails):
    assert (refuses(name, "rocm-interleaved-cache"), outcomes()[name][1]) == (fails, {fails})


def test_elastic_experts_are_refused_for_a_head_that_has_experts():
    assert refuses("elastic", "draft-elastic-experts")
    assert LINE < "0.35" or not refuses("elastic, as advised", "draft-elastic-experts")


def test_sparse_mla_is_warned_of_where_it_has_no_graphs():
    said, has_graphs = outcomes()["sparse"]
    assert has_graphs == (LINE >= "0.35") == ("rocm-sparse-graphs" not in said)


@pytest.mark.skipif(LINE != "0.23", reason="only it has both TurboQuant and model runner V1")
def test_a_turboquant_draft_is_named_where_the_proposer_would_refuse_it():
    said, is_taken = outcomes()["TurboQuant"]
    assert "in a draft's second step" in said["no-backend"].message
    assert not is_taken
    assert "no-backend" not in outcomes()["TurboQuant, one token"][0]


@pytest.mark.skipif(LINE < "0.35", reason="they have no non-causal MLA")
def test_aiter_has_no_kernel_for_a_block_of_two_tokens_on_few_heads():
    assert outcomes()["two tokens"] == [False, False, True]


def deepseek_v4s_verdicts(method, parallel):
    """Return whether the plan refuses, and whether vLLM's experts and MTP head do."""
    from vllm.models.deepseek_v4.amd import model, mtp

    target = made_up.model("DeepseekV4ForCausalLM")
    speculation = made_up.speculation(method=method, target=target, parallel=parallel)
    setup = made_up.setup(speculation, release=vllm_release())
    planned = card.absent(catalog.find("mi300x")).limits(setup, Plan())

    config = mock.MagicMock(quant_config=None)
    config.parallel_config.enable_expert_parallel = parallel.expert
    config.parallel_config.data_parallel_size = parallel.data
    vars(config.model_config.hf_config).update(vision_n_layers=0, num_hash_layers=0)
    experts = object.__new__(model.DeepseekV4MoE)
    with (
        mock.patch.multiple(
            model, GateLinear=mock.DEFAULT, get_tensor_model_parallel_world_size=int
        ),
        mock.patch("vllm.config.get_current_vllm_config_or_none", return_value=config),
        mock.patch.object(mtp, "DeepSeekV4MultiTokenPredictor") as head,
    ):
        said = [refusal(experts.__init__, config, "layers.0.ffn")]
        head().layers = {"0": SimpleNamespace(mtp_block=SimpleNamespace(ffn=experts))}
        said += [refusal(mtp.DeepSeekV4MTP, vllm_config=config)] * (method == "mtp")
    ours = any(finding.id == "rocm-fused-shared-experts" for finding in planned)
    return ours, "fused shared experts" in str(said)


@pytest.mark.survey
@pytest.mark.skipif(LINE < "0.35", reason="their classes have no such refusal")
def test_deepseek_v4s_fused_shared_experts_are_refused_where_its_classes_refuse_them():
    engines = [("mtp", Parallel()), ("ngram", Parallel(data=2))]
    engines += [("ngram", Parallel()), ("mtp", Parallel(data=2, expert=True))]
    fused = AITER | {"VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS": "1"}
    verdicts = on_rocm(
        lambda: [deepseek_v4s_verdicts(*engine) for engine in engines],
        aiter=PINNED_AITER,
        env=fused,
    )
    assert verdicts == [(True, True), (True, True), (False, False), (False, False)]
