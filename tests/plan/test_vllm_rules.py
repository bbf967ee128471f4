"""Each of vLLM's own rules refuses a config, on which vLLM's worker is then seen to fail."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import pytest
from packaging.version import Version

from tests.methods.pairs import pair
from tests.patches.configs import STOCK, eagle3, engine_config, refusal
from tests.plan import made_up
from tests.support import engines
from tests.support.drafts import draft
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny
from vllm_accel.plan import vllm_rules

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
HAS_V1 = LINE < "0.35"
RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if HAS_V1 else {}
TWO_RANKS = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
ARGMAX = {"use_local_argmax_reduction": True}


def start(target, speculative, **engine_args):
    engines.start(target, dict(speculative), enforce_eager=True, **engine_args)


def build_the_proposer(target, speculative, **engine_args):
    import torch
    from vllm.v1.spec_decode.draft_model import DraftModelProposer

    DraftModelProposer(engine_config(target, speculative, **engine_args), torch.device("cpu"))


def build_the_drafts_attention(target, speculative, **engine_args):
    from vllm.model_executor.models import llama

    config = engine_config(target, speculative, **engine_args)
    draft = config.speculative_config.draft_model_config.hf_config
    with mock.patch.object(llama, "get_tensor_model_parallel_world_size", return_value=2):
        llama.LlamaAttention(
            draft, draft.hidden_size, draft.num_attention_heads, draft.num_key_value_heads
        )


@dataclass(frozen=True)
class Case:
    target: object
    sound: dict
    """A speculative config that is accepted."""
    ours: str
    vllms: str
    speculative: dict = field(default_factory=dict)
    args: dict = field(default_factory=dict)
    """With `speculative`, the changes that are refused."""
    worker: Callable = start
    env: dict = field(default_factory=dict)

    def with_the_changes(self, function):
        with mock.patch.dict("os.environ", self.env):
            return refusal(function, self.target, self.sound | self.speculative, **self.args)


def all_cases(folder):
    small, head, eagle = pair("draft_model"), pair("mtp"), pair("eagle")
    draft_model, mtp = small.speculative_config("draft_model"), head.speculative_config("mtp")
    odd = eagle3(folder / "odd", hidden_size=96, num_attention_heads=6, num_key_value_heads=3)
    found = {
        "local argmax": Case(head, mtp, "does not support use_local", "get_top_tokens", ARGMAX),
        "KV heads": Case(
            tiny("llama"),
            odd,
            "6 heads and 3 KV heads, on 2 ranks",
            "AssertionError",
            args=TWO_RANKS,
            worker=build_the_drafts_attention,
        ),
    }
    if not HAS_V1:
        sampled = eagle.speculative_config("eagle", draft_sample_method="probabilistic")
        found["sampled"] = Case(eagle, sampled, "a probabilistic draft", "not compatible", ARGMAX)
        return found
    config = shutil.copytree(small.draft, folder / "mrope") / "config.json"
    mrope = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 6, 6]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | mrope))
    processors = {"logits_processors": ["tests.runtime.logits_processor:BanEcho"]}
    for name, ours, vllms, speculative, args in (
        (
            "unpadded",
            "padded batches",
            "only supports padded",
            {"disable_padded_drafter_batch": True},
            {},
        ),
        ("M-RoPE", "cannot have M-RoPE", "support M-RoPE", {"model": str(config.parent)}, {}),
        (
            "parallel",
            "has no pard_token",
            "must have `pard_token`",
            {"parallel_drafting": True},
            {},
        ),
        ("processors", "no custom logits", "ustom logits processors", {}, processors),
    ):
        found[name] = Case(small, draft_model, ours, vllms, speculative, args)
    one_rank = {"draft_tensor_parallel_size": 1}
    found["ranks"] = Case(
        small, draft_model, "as many", "must be the same", one_rank, TWO_RANKS, build_the_proposer
    )
    if LINE == "0.18":
        images = {"language_model_only": False}
        found["multimodal"] = Case(
            tiny("kimi-k25"),
            draft_model,
            "a multimodal target",
            "multimodal models",
            {},
            images,
            build_the_proposer,
        )
    return found


def configured(cases):
    return {
        name: (
            refusal(engine_config, case.target, case.sound),
            case.with_the_changes(engine_config),
        )
        for name, case in cases.items()
    }


def in_the_worker(cases):
    return {name: case.with_the_changes(case.worker) for name, case in cases.items()}


def load_a_windowed_draft_on_split_ranks(target, speculative, **_):
    """The host has no context parallelism, so the loaded speculator is told that it has."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    llm = engines.start(target, target.speculative_config("dflash"), enforce_eager=True)
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    runner.speculator.dcp_size = speculative["draft_decode_context_parallel_size"]
    with mock.patch.object(DraftModelSpeculator, "load_model"):
        runner.speculator.load_model(runner.model)


def rarer_cases(folder):
    llama, layers = pair("lookup"), {"eagle_aux_hidden_state_layer_ids": [1, 2]}
    extraction = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    extraction["draft_model_config"] = {"hf_config": layers}
    wrong_extractions = {
        "two tokens": ({"num_speculative_tokens": 2}, "AssertionError" if HAS_V1 else "to be 1"),
        "unpadded or sampled": (
            ({"disable_padded_drafter_batch": True}, "not supported with extract")
            if HAS_V1
            else ({"draft_sample_method": "probabilistic"}, "only supports draft_sample")
        ),
    }
    found = {
        name: Case(llama, extraction, "takes one speculative token", vllms, changes)
        for name, (changes, vllms) in wrong_extractions.items()
    }
    if LINE == "0.18":
        ngram = llama.speculative_config("ngram", prompt_lookup_max=3)
        forced = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
        found["runner V2"] = Case(llama, ngram, "has only EAGLE", "not supported yet", env=forced)
        return found
    hybrid, invariant = pair("mtp on Qwen3-Next"), {"VLLM_BATCH_INVARIANT": "1"}
    # First, since a process sets up the groups for experts only with its first engine.
    found = {
        "invariant": Case(
            hybrid, hybrid.speculative_config("mtp"), "batch-invariantly", "GDN_ATTN", env=invariant
        ),
        **found,
    }
    if HAS_V1:
        return found
    eagle, windowed, fp8 = (
        pair("eagle"),
        pair("dflash, windowed"),
        {"draft_lm_head_quantization": "fp8"},
    )
    sound = eagle.speculative_config("eagle")
    pruned = draft(folder / "pruned", tiny("llama")).speculative_config()
    return found | {
        "float32 head": Case(eagle, sound, "16-bit head", "fp16/bf16 lm_head", fp8),
        "pruned head": Case(
            tiny("llama"), pruned, "16-bit", "shares the", fp8, {"dtype": "bfloat16"}
        ),
        "split window": Case(
            windowed,
            windowed.speculative_config("dflash"),
            "cannot split its context",
            "use sliding-window attention",
            {"draft_decode_context_parallel_size": 2},
            {
                "tensor_parallel_size": 4,
                "decode_context_parallel_size": 2,
                "distributed_executor_backend": "mp",
            },
            load_a_windowed_draft_on_split_ranks,
        ),
    }


@pytest.mark.parametrize(
    "listing", [all_cases, pytest.param(rarer_cases, marks=pytest.mark.survey)]
)
def test_each_rule_refuses_early_what_a_worker_would_refuse_late(tmp_path, listing):
    cases = listing(tmp_path)
    planned = isolated(configured, cases, env=RUNNER)
    stock = isolated(in_the_worker, cases, env=RUNNER | STOCK)
    wrong = {
        name: (planned[name], stock[name])
        for name, case in cases.items()
        if planned[name][0]
        or case.ours not in str(planned[name][1])
        or case.vllms not in str(stock[name])
    }
    assert not wrong, json.dumps(wrong, indent=1)


def build_exaones_head():
    from vllm.model_executor.models.exaone_moe_mtp import ExaoneMoeMTP

    ExaoneMoeMTP(vllm_config=mock.MagicMock(**{"cache_config.enable_prefix_caching": True}))


@pytest.mark.survey
@pytest.mark.skipif(LINE != "0.18", reason="later heads have prefix caching")
def test_exaones_head_is_refused_prefix_caching():
    """The pinned transformers cannot read its config."""
    head = made_up.speculation(method="mtp", draft=made_up.model("ExaoneMoeMTP"))
    setups = (made_up.setup(head, release=Version(LINE), prefix_caching=on) for on in (True, False))
    found = [[finding.id for finding in vllm_rules.refusals(setup, "rocm")] for setup in setups]
    assert found == [["mtp-prefix-caching"], []]
    assert "does not support prefix caching" in isolated(refusal, build_exaones_head)


def with_local_argmax(architectures):
    from vllm import ModelRegistry

    known = (name for name in architectures if name in ModelRegistry.models)
    return {
        hasattr(ModelRegistry.models[name].load_model_cls(), "get_top_tokens") for name in known
    }


def test_the_lists_of_classes_with_local_argmax_are_vllms():
    listed = vllm_rules.WITH_LOCAL_ARGMAX_IN_V1 if HAS_V1 else vllm_rules.WITHOUT_LOCAL_ARGMAX_IN_V2
    assert isolated(with_local_argmax, listed) == {HAS_V1}


def balance_the_head_elastically():
    """The host has no expert balancing, so it is switched on once the head has loaded."""
    from vllm.model_executor.models.interfaces import is_mixture_of_experts

    llm = engines.start(pair("mtp"), pair("mtp").speculative_config("mtp"), enforce_eager=True)
    [runner] = llm.collective_rpc(lambda worker: worker.model_runner)
    if HAS_V1:  # It asserts this in the midst of loading.
        assert not is_mixture_of_experts(runner.drafter.model), "Elastic EP"
    runner.parallel_config.enable_eplb = runner.parallel_config.enable_elastic_ep = True
    runner.eplb.maybe_register_speculator(runner.speculator, runner.speculative_config, False)


@pytest.mark.survey
def test_vllm_refuses_elastic_experts_in_deepseeks_head():
    assert "Elastic EP" in isolated(refusal, balance_the_head_elastically, env=RUNNER)


def warnings_of(settings):
    from vllm_accel.plan.apply import plan_of

    head = pair("mtp")
    configs = (engine_config(head, head.speculative_config("mtp", **each)) for each in settings)
    return [[x.id for x in plan_of(each).findings if x.severity == "warning"] for each in configs]


@pytest.mark.skipif(LINE == "0.18", reason="its verification is always lossless")
def test_a_verification_that_changes_the_text_is_warned_of():
    lossy = [{"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}]
    lossy += [] if HAS_V1 else [{"rejection_sample_method": "fly"}]
    lossless = {"rejection_sample_method": "standard" if HAS_V1 else "block"}
    assert isolated(warnings_of, [lossless, *lossy]) == [[], *[["verification-lossy"]] * len(lossy)]
