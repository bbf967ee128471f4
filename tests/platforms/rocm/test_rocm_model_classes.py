"""The classes that vLLM has for ROCm alone give a draft the right aux states, on two cards too."""

import copy
import inspect
import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import wrapt

from tests.plan import made_up
from tests.platforms.rocm.deployments import AITER, cases
from tests.simulated.rocm_card.engine import FORKED_RANKS, on_card
from tests.support import engines, traffic
from tests.support_matrix import checkpoints, recipes, reference, rocm, trial
from vllm_accel.compat.configs import Parallel
from vllm_accel.compat.version import vllm_release
from vllm_accel.methods import support_matrix
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms.catalog import find
from vllm_accel.platforms.host import recurrent
from vllm_accel.platforms.rocm.card import RocmCard

pytestmark = pytest.mark.slow

TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
PROMPT = trial.PROMPT
MODELS = Path(find_spec("vllm").origin).with_name("models")


def deepseek(architecture, _):
    """A dense MLA checkpoint under the sparse model's name, with dense attention in its layers."""
    from transformers import AutoModelForCausalLM
    from vllm.model_executor.models import config, deepseek_v2
    from vllm.models.deepseek_v32.amd import model

    def dense_attention(vllm_config, config, prefix, **_):
        del (config := copy.copy(config)).index_topk
        sizes = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank")
        attention = deepseek_v2.DeepseekV2MLAAttention(
            *(vllm_config, config, config.hidden_size, config.num_attention_heads),
            *(getattr(config, size) for size in (*sizes, "kv_lora_rank")),
            cache_config=vllm_config.cache_config,
            prefix=prefix,
            reduce_results=False,
        )
        attention.forward = partial(attention.forward, llama_4_scaling=None)
        return attention

    def with_an_index_size(init, _, args, kwargs):
        (fields := kwargs["vllm_config"].model_config.hf_config).index_topk = 16
        init(*args, **kwargs)
        del fields.index_topk

    model.DeepseekV32MLAAttention = dense_attention
    wrapt.wrap_function_wrapper(model.DeepseekV32Model, "__init__", with_an_index_size)
    config.MODELS_CONFIG_MAP.pop(architecture, None)  # It insists on the indexer.
    target, draft = traffic.root() / "mla-moe", traffic.root() / "eagle3"
    speculative = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 2}
    arguments = {"hf_overrides": {"architectures": [architecture]}, "dtype": "float16"}
    return AutoModelForCausalLM.from_pretrained(target).float(), target, speculative, arguments


def as_in_the_matrix(architecture, folder):
    recipes.SMALL["head_dim"] = 128 if "MiniMax" in architecture else 32  # The card's least.
    original = checkpoints.write_target(architecture, folder / "target")
    speculative = checkpoints.write_draft(folder / "draft", trial.IDS, own_head=False)
    config = json.loads((path := folder / "draft/config.json").read_text())
    heads = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    path.write_text(json.dumps(config | heads))
    recurrent.install()  # Triton's interpreter cannot run Gated DeltaNet's prefill.
    return original, folder / "target", speculative, {}


def watch_the_draft(worker):
    def keep(propose, _, args, kwargs):
        states = inspect.signature(propose).bind(*args, **kwargs).arguments["aux_hidden_states"]
        worker.given.append([state[: len(PROMPT)].float().cpu() for state in states])
        return propose(*args, **kwargs)

    worker.given = []
    if speculator := worker.model_runner.speculator:
        speculator.propose = wrapt.FunctionWrapper(speculator.propose, keep)
    return type(worker.get_model()).__module__


def serve(architecture, ranks, folder):
    prepare = deepseek if architecture in rocm.DEEPSEEK else as_in_the_matrix
    original, target, speculative, arguments = prepare(architecture, folder)
    llm = trial.start(
        target, speculative, True, disable_custom_all_reduce=True, **arguments | ranks
    )
    modules = llm.collective_rpc(watch_the_draft)
    [answer] = engines.greedy(llm, [PROMPT], new_tokens=3)
    given = llm.collective_rpc(lambda worker: [[x.tolist() for x in y] for y in worker.given[:1]])
    depth = original.config.get_text_config().num_hidden_layers
    logits, states = reference.computed_by(original, PROMPT + answer, depth)
    assert reference.are_greedy(answer, logits[len(PROMPT) - 1 : -1])
    expected = [state[: len(PROMPT)].tolist() for state in states[:: len(states) // 2]]
    return modules, [first for rank in given for first in rank], expected


@pytest.mark.parametrize(
    ("architecture", "ranks"),
    [
        each
        for architecture in rocm.VERIFIED
        for name, ranks in {"TP": TP, "PP": PP}.items()
        if ranks is TP or architecture in rocm.IN_STAGES
        for each in cases(
            f"{architecture}, {name}=2",
            architecture,
            ranks,
            lines=["0.35"],
            in_ci=["0.35"] * ((architecture, name) == (rocm.DEEPSEEK[0], "TP")),
        )
    ],
)
def test_the_draft_gets_transformers_states(architecture, ranks, tmp_path):
    env = FORKED_RANKS
    if architecture in rocm.DEEPSEEK:
        env = env | AITER | {"VLLM_ACCEL_AUX_LAYERS": "0,1,2"}
    modules, given, expected = on_card(serve, architecture, ranks, tmp_path, env=env)
    assert all(".amd." in module for module in modules)
    assert len(given) == (2 if ranks is TP else 1)
    for states in given:
        for state, right in zip(torch.tensor(states), torch.tensor(expected), strict=True):
            assert (state - right).norm() < 0.02 * right.norm()


def test_each_class_for_rocm_that_captures_states_has_been_read():
    capturing = [path for path in MODELS.glob("*/amd/*.py") if "aux_hidden" in path.read_text()]
    assert {path.parts[-3] for path in capturing} <= set(rocm.READ)


def test_the_support_table_knows_each_verified_architecture_that_has_a_class_for_rocm():
    from vllm.model_executor.models.registry import _VLLM_MODELS

    packages = {f"vllm.models.{path.parent.name}" for path in MODELS.glob("*/amd")}
    records = support_matrix.installed().architectures
    verified = {name for name in records if records[name].status is support_matrix.Status.VERIFIED}
    theirs = {name for name, (module, _) in _VLLM_MODELS.items() if module in packages}
    assert verified & theirs == {*rocm.VERIFIED, *rocm.UNVERIFIED}


@pytest.mark.parametrize(
    ("package", "architecture"),
    [
        ("deepseek_v4", "DeepseekV4ForCausalLM"),
        ("deepseek_v41", "DeepseekV41ForCausalLM"),
        ("kimi_k3", "KimiK3ForConditionalGeneration"),
        ("kimi_k3", "KimiLinearForCausalLM"),
        ("minimax_m3", "MiniMaxM3SparseForCausalLM"),
    ],
)
def test_stages_are_refused_where_rocms_class_has_no_relay(package, architecture):
    relays = any(
        "over_pp = True" in path.read_text() for path in MODELS.glob(f"{package}/amd/*.py")
    )
    for stages in (1, 2):
        speculation = made_up.speculation(
            made_up.model(architecture), parallel=Parallel(pipeline=stages)
        )
        setup = replace(made_up.setup(speculation), release=vllm_release())
        refused = {each.id for each in RocmCard(find("mi300x")).limits(setup, Plan())}
        assert ("rocm-target-pipeline" in refused) == (stages > 1 and not relays)
