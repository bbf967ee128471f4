"""Layers that share a KV cache tensor give transformers' tokens, whatever their backends."""

import random

import pytest

from tests.platforms.rocm.deployments import AITER, ROCM, TRITON, Deployment, cases, without
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

TARGET, DRAFT = "VLLM_ACCEL_ATTENTION_BACKEND", "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND"
SEEDS, SEED_IN_CI = range(12), 4


def drawn(seed):
    """Draw a target and a draft, of which at least one has a window, and a backend for each."""
    draw = random.Random(seed).choice
    target = draw(["dense", "windows", "short windows"])
    windowed = ["windowed", "narrow, short window"]
    draft = draw(windowed if target == "dense" else [*windowed, "dense", "narrow"])
    env = dict(draw([{}, AITER]))
    names = ["AUTO", "ROCM_ATTN", "TRITON_ATTN", *["ROCM_AITER_UNIFIED_ATTN"] * bool(env)]
    env[TARGET] = draw([*names, *["ROCM_AITER_FA"] * bool(env)])
    env[DRAFT] = draw([name for name in names if name != env[TARGET]])
    if LINE == "0.23":
        env["VLLM_USE_V2_MODEL_RUNNER"] = draw("01")
    return Deployment(target, draft, env)


@pytest.mark.parametrize(
    "deployment",
    [
        case
        for seed in SEEDS
        for case in cases(f"seed {seed}", drawn(seed), in_ci=["0.18"] * (seed == SEED_IN_CI))
    ],
)
def test_any_windows_and_backends_give_the_targets_tokens(deployment):
    served = deployment.serve()
    assert served.error is None, served.error
    assert served.shared
    assert served.answers == deployment.checkpoints[0].answers


NO_FLAGS = Deployment("dense", "windowed")


@pytest.mark.parametrize("deployment", cases("0.23", NO_FLAGS, lines=["0.23"], in_ci=["0.23"]))
def test_a_windowed_draft_leaves_a_full_attention_targets_cache_alone(deployment):
    served = deployment.serve()
    assert (served.error, served.shared, served.backends) == (None, True, (TRITON, ROCM))
    assert served.answers == deployment.checkpoints[0].answers


@pytest.mark.parametrize(
    "deployment",
    [*cases("0.23", NO_FLAGS, lines=["0.23"]), *cases("0.18", drawn(SEED_IN_CI), lines=["0.18"])],
)
def test_without_the_patch_the_layers_overwrite_each_other(deployment):
    served = deployment.serve(before=without("shared-cache-layout"))
    assert served.error is None, served.error
    assert served.answers != deployment.checkpoints[0].answers


@pytest.mark.parametrize("deployment", cases("0.23", NO_FLAGS, lines=["0.23"]))
def test_with_the_patch_disabled_both_models_take_one_backend(deployment):
    disabled = {"VLLM_ACCEL_DISABLE_PATCHES": "shared-cache-layout"}
    served = Deployment(deployment.target, deployment.draft, disabled).serve()
    assert (served.error, served.backends) == (None, (TRITON, TRITON))
    assert served.answers == deployment.checkpoints[0].answers
