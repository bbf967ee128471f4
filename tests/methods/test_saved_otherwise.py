"""EAGLE's and the block drafts load from the same unusual checkpoints as Eagle3's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu

from tests.methods.pairs import Pair, pair
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.targets import WIDTH

pytestmark = pytest.mark.slow
STATES = torch.linspace(-3, 3, 2 * WIDTH).view(2, WIDTH)


def mlp_and_answers(tiny, method):
    from vllm_accel.compat.worker import draft_model

    llm = engines.start(tiny, tiny.speculative_config(method), enforce_eager=True)
    [draft] = llm.collective_rpc(lambda worker: draft_model(worker.model_runner))
    output = draft.model.layers[0].mlp(STATES).tolist()
    return output, engines.greedy(llm, tiny.reference["prompts"])


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("dflash on Llama", "dflash"),
        pytest.param("dspark on Llama", "dspark", marks=pytest.mark.survey),
        pytest.param("eagle", "eagle", marks=pytest.mark.survey),
    ],
)
def test_a_draft_with_gelu_and_its_tensors_under_model(tmp_path, name, method):
    tiny = Pair(shutil.copytree(pair(name).folder, tmp_path / "pair"))
    tensors, config = tiny.draft / "model.safetensors", tiny.draft / "config.json"
    weights = {key: each.clone() for key, each in load_file(tensors).items()}
    save_file({f"model.{key}": each for key, each in weights.items()}, tensors)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "gelu"}))
    output, answers = isolated(mlp_and_answers, tiny, method)
    gate, up, down = (weights[f"layers.0.mlp.{x}_proj.weight"].T for x in ("gate", "up", "down"))
    wanted = (gelu(STATES @ gate) * (STATES @ up)) @ down
    torch.testing.assert_close(torch.tensor(output), wanted, rtol=1e-4, atol=1e-4)
    assert answers == tiny.reference["answers"]
