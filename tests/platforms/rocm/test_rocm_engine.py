"""Eagle3 in vLLM's real engine on the simulated card, with the backends that we choose."""

from dataclasses import replace

import pytest

from tests.platforms.rocm.deployments import (
    AITER,
    AITER_MLA,
    EVERY_LINE,
    FA,
    ROCM,
    TRITON,
    TRITON_MLA,
    UNCHUNKED_ON_0_23,
    UNIFIED,
    Deployment,
    assert_serves_rightly,
    by_line,
    cases,
)

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

OUR_KERNELS = {
    "VLLM_ACCEL_ATTENTION_BACKEND": "ACCEL_MLA",
    "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "ACCEL_VERIFY",
}
# On 0.23 only some dense models get the second runner. On 0.35 every one does.
DENSE, OTHERS = by_line(1, 2, 2), by_line(1, 1, 2)


@pytest.mark.parametrize(
    ("deployment", "runner", "backends"),
    [
        *cases(
            "dense",
            Deployment("dense"),
            DENSE,
            (TRITON, by_line(TRITON, ROCM, TRITON)),
            in_ci=EVERY_LINE,
        ),
        *cases(
            "dense, AITER",
            Deployment("dense", env=AITER),
            DENSE,
            (FA, by_line(FA, UNIFIED, UNIFIED)),
        ),
        *cases(
            "dense, first runner",
            Deployment("dense", env={"VLLM_USE_V2_MODEL_RUNNER": "0"}),
            1,
            (TRITON, ROCM),
            lines=["0.23"],
        ),
        *cases(
            "windows", Deployment("short windows"), DENSE, (TRITON, by_line(TRITON, ROCM, TRITON))
        ),
        *cases(
            "windows, AITER",
            Deployment("short windows", env=AITER),
            DENSE,
            (FA, by_line(FA, UNIFIED, UNIFIED)),
        ),
        *cases("MLA", Deployment("mla", "mla"), OTHERS, (TRITON_MLA, TRITON_MLA)),
        *cases(
            "MLA, AITER",
            Deployment("mla", "mla", AITER),
            OTHERS,
            (AITER_MLA, AITER_MLA),
            in_ci=["0.18", "0.35"],
        ),
        *cases(
            "MLA, dense draft, AITER",
            Deployment("mla", env=AITER),
            OTHERS,
            by_line((TRITON_MLA, TRITON), (AITER_MLA, UNIFIED), (AITER_MLA, UNIFIED)),
        ),
        *cases(
            "Mamba, AITER",
            Deployment("hybrid", env=AITER, args=UNCHUNKED_ON_0_23),
            OTHERS,
            (UNIFIED, UNIFIED),  # Beside Mamba, only a backend with all the default's block sizes.
            lines=["0.23", "0.35"],
        ),
        *cases(
            "our kernels",
            Deployment("mla", env=OUR_KERNELS),
            OTHERS,
            ("AccelMLABackend", "AccelVerifyBackend"),
        ),
    ],
)
def test_a_cards_runner_serves_eagle3_with_our_backends(deployment, runner, backends):
    assert_serves_rightly(deployment)
    assert (deployment.serve().runner, deployment.serve().backends) == (runner, backends)


@pytest.mark.parametrize(
    "deployment",
    cases("0.23", Deployment("dense", "narrow", {"VLLM_USE_V2_MODEL_RUNNER": "0"}), lines=["0.23"]),
)
def test_a_chunk_of_a_prompt_ends_in_a_wrong_token_for_the_draft_as_in_stock(deployment):
    whole = replace(deployment, args=UNCHUNKED_ON_0_23)
    assert_serves_rightly(whole)
    assert deployment.serve().answers == whole.serve().answers
    assert deployment.serve().proposals == deployment.serve(stock=True).proposals
    assert deployment.serve().proposals != whole.serve().proposals
