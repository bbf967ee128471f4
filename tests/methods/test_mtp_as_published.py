"""An MTP head proposes as plain torch does where its target is overridden or is Quark's."""

import json
import shutil

import pytest
from safetensors import safe_open

from tests.methods.pairs import Pair, pair
from tests.methods.serving import serve
from tests.methods.test_in_the_engine import assert_proposals_are_the_references
from tests.patches.configs import engine_config, refusal
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
SAVED_LENGTH = 16


def edited(name, folder, **changes):
    """Return a copy of the pair with these changes to its config, and the config that it had."""
    copy = Pair(shutil.copytree(pair(name).folder, folder / "pair"))
    config = json.loads((copy.path / "config.json").read_text())
    (copy.path / "config.json").write_text(json.dumps(config | changes))
    return copy, config


def without(patch):
    return {"VLLM_ACCEL_DISABLE_PATCHES": patch}


def heads_config(tiny, **engine_args):
    config = engine_config(tiny, tiny.speculative_config("mtp"), revision="v2", **engine_args)
    head = config.speculative_config.draft_model_config
    return head.max_model_len, head.hf_config.rope_parameters["rope_type"], head.revision


def test_the_head_gets_the_targets_rope_length_and_revision(tmp_path):
    tiny, trained = edited("mtp", tmp_path, rope_scaling=None, max_position_embeddings=SAVED_LENGTH)
    yarn = trained["rope_scaling"] | {"rope_type": "yarn", "rope_theta": trained["rope_theta"]}
    # Both keys reach the target from 0.35, and only the other one reaches the head.
    overrides = {"rope_scaling" if LINE >= "0.35" else "rope_parameters": yarn}
    overrides["max_position_embeddings"] = trained["max_position_embeddings"]
    served = isolated(serve, tiny, tiny.speculative_config("mtp"), hf_overrides=overrides)
    assert served.answers == tiny.reference["answers"]
    assert_proposals_are_the_references(served, tiny.reference)
    mended, stock = (
        isolated(heads_config, tiny, hf_overrides=overrides, env=env)
        for env in ({}, without("mtp-head-config"))
    )
    assert mended == (engines.SMALL["max_model_len"], "yarn", "v2")
    assert stock[1:] == ("default", None)
    assert stock[0] == SAVED_LENGTH or LINE >= "0.35"


def serve_quark(tiny):
    import torch
    from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig

    QuarkConfig.get_supported_act_dtypes = lambda _: [torch.float32]  # as the reference has
    return serve(tiny, tiny.speculative_config("mtp"))


@pytest.mark.skipif(LINE >= "0.35", reason="vLLM has the fix")
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.survey)])
def test_experts_that_quark_has_excluded_are_loaded(tmp_path, fused):
    """The host cannot compute in MXFP4, so the target's modules are excluded like the head's."""
    with safe_open(pair("mtp on GLM").path / "model.safetensors", "pt") as file:
        modules = {name.rpartition(".")[0] for name in file.keys()}  # noqa: SIM118
    if fused:
        modules = {"".join(name.partition(".experts")[:2]) for name in modules}
    mxfp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
    quark = {
        "quant_method": "quark",
        "exclude": sorted(modules),
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "global_quant_config": {
            "weight": mxfp4 | {"is_dynamic": False},
            "input_tensors": mxfp4 | {"is_dynamic": True},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    }
    tiny, _ = edited("mtp on GLM", tmp_path, quantization_config=quark)
    served = isolated(serve_quark, tiny)
    assert served.answers == tiny.reference["answers"]
    assert_proposals_are_the_references(served, tiny.reference)
    stock = isolated(refusal, serve_quark, tiny, env=without("quark-excluded-experts"))
    assert ("AssertionError" if fused else "must match the size of tensor") in stock
