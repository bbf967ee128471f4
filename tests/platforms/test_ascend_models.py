"""Targets and drafts that vllm-ascend builds otherwise than vLLM: rotated, replaced or split."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.patches.configs import engine_config, refusal
from tests.simulated import cases
from tests.simulated.ascend import on_ascend
from tests.simulated.cases import Case
from tests.support.drafts import STYLES, random_weights
from tests.support.eagle3 import Eagle3
from tests.support.line import LINE
from tests.support.targets import WIDTH, Target, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

SEEDED = torch.Generator().manual_seed(0)
Q = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=SEEDED)).Q.contiguous()
STATES = torch.randn(5, 3, WIDTH, generator=SEEDED)
LLAMA, MLA = STYLES["llama"], STYLES["mla-v2"]
ROTATED = {
    "llama": LLAMA,
    "an alias": STYLES["minimax"],
    "norm_before_fc": LLAMA | {"norm_before_fc": True},
    "fc_norm": LLAMA | {"fc_norm": True},
    "no lm_head": LLAMA | {"draft_vocab_size": LLAMA["vocab_size"], "headless": True},
    **({} if LINE == "0.18" else {"MLA": MLA, "MLA, fc_norm": MLA | {"fc_norm": True}}),
}
REFUSED = {
    "has both norm_before_fc and fc_norm": LLAMA | {"norm_before_fc": True, "fc_norm": True},
    "three states": LLAMA | {"eagle_aux_hidden_state_layer_ids": [1, 2]},
}
TWO_RANKS = {"tensor_parallel_size": 2}
CONTEXT = TWO_RANKS | {"decode_context_parallel_size": 2}
PARALLEL = {
    # First, because the patches that are still waiting follow the mode of the last case.
    "kimi_k2, reported": Case("mla", "mla", args=CONTEXT, env={"VLLM_ACCEL_MODE": "report"}),
    "kimi_k2": Case("mla", "mla", args=CONTEXT),
    "whole draft": Case(args=TWO_RANKS, speculative={"draft_tensor_parallel_size": 1}),
}


def rotated_target(folder):
    shutil.copytree(tiny("llama").path, folder)
    weights = load_file(folder / "model.safetensors")
    weights |= {name: weights[name] @ Q for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(weights, folder / "model.safetensors")
    (folder / "optional").mkdir()
    save_file({"global_rotation": Q}, folder / "optional/quarot.safetensors")
    paths = {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}
    (folder / "quant_model_description.json").write_text(
        json.dumps({"optional": {"quarot": paths}})
    )
    return Target("llama", folder)


def saved_draft(folder, config):
    weights = random_weights(config, len(config.get("eagle_aux_hidden_state_layer_ids", "abc")))
    if not config.get("headless"):
        weights["lm_head.weight"] = torch.ones(config["draft_vocab_size"], WIDTH)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 2}


def loaded(config):
    """What the draft makes of the rotated target's states, its embeddings and its head."""
    from vllm.compilation.backends import set_model_tag
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    if LINE != "0.35":  # as their runner does
        sys.modules["vllm_ascend.patch.worker.patch_draft_quarot"].patch_load_weights(config)
    draft = config.speculative_config.draft_model_config
    # It needs the vendor's operators, and plays no part here.
    attention = mock.patch("vllm.model_executor.layers.mla.MLAAttention")
    with set_current_vllm_config(config), set_model_tag("eagle_head"), torch.no_grad(), attention:
        model = initialize_model(config, model_config=draft)
        get_model_loader(config.load_config).load_weights(model, draft)
        combined = model.float().combine_hidden_states((STATES @ Q).flatten(1))
    tables = model.model.embed_tokens.weight, model.lm_head.weight
    return [tensor.tolist() for tensor in (combined, *tables)]


def replaced_layers():
    """Each layer that we must hook and the vendor has changed, and what it then returns."""
    from vllm_accel.methods import support_matrix
    from vllm_accel.runtime.capture import conventions

    found = {}
    for record in support_matrix.installed().architectures.values():
        for known in record.layers if record.hooked else ():
            module, _, name = known.partition("@")[0].rpartition(".")
            layer = getattr(sys.modules.get(module), name, None)  # To patch it, they import it.
            if layer and (now := conventions.identity(layer)) != known:
                found[now] = returns_the_whole_stream(layer) and conventions.established().get(now)
    return found


def returns_the_whole_stream(layer):
    parts = SimpleNamespace(
        use_sequence_parallel_moe=False,
        use_moe=False,
        input_layernorm=torch.tanh,
        self_attn=lambda positions, hidden_states: hidden_states.sin(),
        post_attention_layernorm=torch.sigmoid,
        mlp=torch.cos,
    )
    given = STATES[:, 0]
    attended = given + given.tanh().sin()
    returned = layer.forward(parts, torch.arange(len(given)), given.clone())
    return torch.allclose(returned, attended + attended.sigmoid().cos())


def vendors_classes():
    """Where vLLM's class has no capture: whether the vendor's has, and whether we know that."""
    from vllm import ModelRegistry
    from vllm.platforms import current_platform

    from vllm_accel.methods import support_matrix

    found = {}
    for name, record in support_matrix.installed().architectures.items():
        entry = ModelRegistry.models.get(name)
        theirs = getattr(entry, "module_name", "").startswith("vllm_ascend.")
        if theirs and (record.hooked or record.status.value == "refused"):
            setter = getattr(entry.load_model_cls(), "set_aux_hidden_state_layers", None)
            has = setter is not None and not setter.__module__.startswith("vllm_accel.")
            found[name] = has, current_platform.accel_card().captures_itself(name)
    return found


def work(target, drafts):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    from vllm_accel.plan.apply import plan_of

    def configured(name):
        return engine_config(target, drafts[name], dtype="float16", enforce_eager=True)

    parallel = cases.run_cases(PARALLEL)
    configs = {name: configured(name) for name in ROTATED}
    importlib.import_module("vllm_ascend.worker.worker")
    importlib.import_module("vllm_ascend.utils").adapt_patch()
    torch.npu.current_device = lambda: 0
    with set_current_vllm_config(configs["llama"]):
        distributed.init_distributed_environment(1, 0, "tcp://127.0.0.1:0", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
    return SimpleNamespace(
        parallel=parallel,
        said=[each.id for each in plan_of(configs["llama"]).findings],
        refused={name: refusal(configured, name) for name in REFUSED},
        loaded={name: loaded(config) for name, config in configs.items()},
        layers=replaced_layers(),
        classes=vendors_classes(),
    )


@pytest.fixture(scope="module")
def worker():
    with TemporaryDirectory() as folder:
        each = enumerate((ROTATED | REFUSED).items())
        drafts = {name: saved_draft(Path(folder, str(at)), config) for at, (name, config) in each}
        return on_ascend(work, rotated_target(Path(folder, "target")), drafts)


@pytest.mark.parametrize("name", ROTATED)
def test_a_draft_sees_through_a_rotated_target(worker, name):
    original = Eagle3(ROTATED[name], random_weights(ROTATED[name], 3), tiny("llama").embeddings())
    combined, embeddings, head = map(torch.tensor, worker.loaded[name])
    torch.testing.assert_close(combined, original.combine(STATES), atol=0.02, rtol=0)
    torch.testing.assert_close(embeddings, original.embeddings, atol=0.002, rtol=0)
    if ROTATED[name].get("headless"):
        unrotated = load_file(tiny("llama").path / "model.safetensors")["lm_head.weight"]
        torch.testing.assert_close(head, unrotated, atol=0.002, rtol=0)
    assert "ascend-quarot" in worker.said


@pytest.mark.parametrize("why", REFUSED)
def test_a_draft_that_cannot_be_rotated_is_refused(worker, why):
    assert "The target is rotated" in worker.refused[why]
    assert why in worker.refused[why]


def test_each_layer_that_the_vendor_replaces_is_vouched_for(worker):
    assert list(worker.layers.values()) == ["whole"] * (LINE == "0.35")


def test_we_know_which_of_the_vendors_classes_give_aux_states(worker):
    assert {name for name, (has, known) in worker.classes.items() if has != known} == set()
    assert bool(worker.classes) == (LINE != "0.18")


def test_a_draft_on_one_rank_is_planned_as_the_runner_has_it(worker):
    outcome = worker.parallel["whole draft"]
    assert outcome.plan.draft.unsharded == (LINE != "0.35")
    assert any("ignores that" in each for each in outcome.warnings) == (LINE == "0.35")


@pytest.mark.skipif(LINE == "0.18", reason="it cannot draft with MLA")
def test_a_kimi_draft_counts_as_mla_under_context_parallelism(worker):
    assert worker.parallel["kimi_k2"].backends == ("AscendMLABackend",) * 2
    assert (worker.parallel["kimi_k2, reported"].failed_in == "config") == (LINE == "0.23")
