"""Each of vLLM's own rules refuses a config, on which vLLM's worker is then seen to fail."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import pytest

from tests.methods.pairs import pair
from tests.patches.configs import STOCK, eagle3, engine_config, refusal
from tests.support import engines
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
            refusal(engine_config, case.target, case.sound | case.speculative, **case.args),
        )
        for name, case in cases.items()
    }


def in_the_worker(cases):
    return {
        name: refusal(case.worker, case.target, case.sound | case.speculative, **case.args)
        for name, case in cases.items()
    }


def test_each_rule_refuses_early_what_a_worker_would_refuse_late(tmp_path):
    cases = all_cases(tmp_path)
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
