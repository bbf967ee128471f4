"""What serves under stock vLLM on the simulated card serves with us, and gives the same tokens."""

from dataclasses import replace

import pytest

from tests.platforms.rocm.deployments import (
    AITER,
    EVERY_LINE,
    ROCM,
    TRITON,
    Deployment,
    by_line,
    cases,
)

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

MAMBAS_DRAFT = by_line(None, "dense", "dense")  # Stock 0.18 has no Eagle3 for it.
UNCHUNKED = {"enable_chunked_prefill": False, "max_num_batched_tokens": 128}
MAMBAS_PROMPTS = by_line(UNCHUNKED, {}, {})  # Chunked, stock 0.18 is wrong: see the last test.
MLAS_DRAFT = by_line(None, None, "mla")  # Before, stock verifies wrongly: see the guards' tests.


def both(name, target, draft="dense", lines=EVERY_LINE, in_ci=(), **args):
    """With AITER off and on. `in_ci` is for the second."""
    return [
        *cases(name, Deployment(target, draft, {}, args), lines=lines),
        *cases(f"{name}, AITER", Deployment(target, draft, AITER, args), lines=lines, in_ci=in_ci),
    ]


@pytest.mark.parametrize(
    "deployment",
    [
        *both("no draft", "dense", None),
        *both("windows", "windows", in_ci=["0.35"]),
        *both("Mamba", "hybrid", MAMBAS_DRAFT, **MAMBAS_PROMPTS),
        *both("MLA", "mla", MLAS_DRAFT),
        *both("MiniMax-M3", "minimax-m3", "wide", lines=["0.35"]),
        *both("fp8", "dense", kv_cache_dtype="fp8"),
        *both("blocks of 128", "dense", block_size=128),
        *cases("windows, narrow draft", Deployment("windows", "narrow")),
        *cases("MLA, dense draft", Deployment("mla", args={"async_scheduling": False})),
        *cases("MLA, fp8, AITER", Deployment("mla", MLAS_DRAFT, AITER, {"kv_cache_dtype": "fp8"})),
        *cases("MLA, blocks of 1, AITER", Deployment("mla", MLAS_DRAFT, AITER, {"block_size": 1})),
        *cases("blocks of 48, AITER", Deployment("dense", env=AITER, args={"block_size": 48})),
        *cases("e5m2", Deployment("dense", args={"kv_cache_dtype": "fp8_e5m2"})),
    ],
)
def test_it_serves_as_under_stock_vllm(deployment):
    stock, ours = deployment.serve(stock=True), deployment.serve()
    assert (stock.error, stock.platform) == (None, "vllm.platforms.rocm"), stock.error
    assert (ours.error, ours.platform) == (None, "vllm_accel.platforms.rocm.platform"), ours.error
    assert ours.runner == stock.runner
    assert ours.answers == stock.answers == deployment.checkpoints[0].answers
    if not deployment.draft:
        assert ours.backends == stock.backends


SHORT_WINDOWS = Deployment("short windows", None, args={"attention_backend": "ROCM_ATTN"})


@pytest.mark.parametrize("deployment", cases("ROCM_ATTN", SHORT_WINDOWS, in_ci=["0.23"]))
def test_rocm_attn_attends_to_the_whole_window(deployment):
    served = deployment.serve()
    assert (served.error, served.backends) == (None, (ROCM,))
    assert served.answers == deployment.checkpoints[0].answers


@pytest.mark.parametrize("deployment", cases("ROCM_ATTN", SHORT_WINDOWS, lines=["0.18", "0.23"]))
def test_stocks_window_is_one_token_short(deployment):
    longer = deployment.args | {"hf_overrides": {"sliding_window": 8 + 1}}
    right = deployment.checkpoints[0].answers
    assert replace(deployment, args=longer).serve(stock=True).answers == right
    assert deployment.serve(stock=True).answers not in (None, right)


CHUNKED_MAMBA = Deployment("hybrid", None, AITER)


@pytest.mark.parametrize(
    "deployment", cases("AITER", CHUNKED_MAMBA, lines=["0.18"], in_ci=["0.18"])
)
def test_a_hybrids_chunked_prefill_leaves_aiters_flash_attention(deployment):
    served = deployment.serve()
    assert (served.error, served.backends) == (None, (TRITON,))
    assert served.answers == deployment.checkpoints[0].answers


@pytest.mark.parametrize("deployment", cases("AITER", CHUNKED_MAMBA, lines=["0.18"]))
def test_stock_misreads_a_hybrids_cache_in_a_chunked_prefill(deployment):
    """Its gather takes blocks for contiguous, and beside Mamba they are not."""
    assert deployment.serve(stock=True).answers not in (None, deployment.checkpoints[0].answers)
