"""Faults that show only in a running engine, once vLLM has loaded the draft and its cache.

Each case is served again without the rule or the patch that guards it, and must then fail.
"""

from dataclasses import replace

import pytest

from tests.platforms.rocm.deployments import (
    AITER,
    FA,
    ROCM,
    TRITON,
    UNCHUNKED_ON_0_23,
    UNIFIED,
    Deployment,
    assert_serves_rightly,
    by_line,
    cases,
)

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

DRAFT = "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND"
NO_UNIFIED = AITER | {"VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION": "0"}
FIRST_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": "0"}  # It withholds the target's flag from the draft.
WORKSPACES = NO_UNIFIED | by_line({}, FIRST_RUNNER, {})  # The second fails sooner: see below.


def ignore_layouts():
    from vllm_accel.platforms.rocm import cache_layout

    cache_layout.must_agree = lambda *_: False


def ignore_the_drafts_shape():
    from vllm.v1.attention.backends import rocm_aiter_fa

    from vllm_accel.platforms.rocm import faults

    faults.FAULTS = [each for each in faults.FAULTS if "a draft w" not in each.effect]
    gather = rocm_aiter_fa.cp_mha_gather_cache

    def checked(key_cache, value_cache, key, **others):
        """Upstream may go on silently, and attend to a head that nothing wrote."""
        assert key.shape[1:] == key_cache.shape[2:], "the workspace has other heads"
        gather(key_cache, value_cache, key, **others)

    rocm_aiter_fa.cp_mha_gather_cache = checked


def ignore_the_runner():
    from vllm_accel.platforms.rocm import faults

    faults.FAULTS = [each for each in faults.FAULTS if "runner" not in each.effect]


def ignore_unseen_layers():
    from vllm_accel.selection.options import BlockSizes

    BlockSizes.covers = lambda *_: True


@pytest.mark.parametrize(
    ("deployment", "backend"),
    [
        *cases(
            "target named",
            Deployment(
                "windows", env=AITER | FIRST_RUNNER, args={"attention_backend": "ROCM_ATTN"}
            ),
            ROCM,
            lines=["0.23"],
            in_ci=["0.23"],
        ),
        *cases(
            "draft named", Deployment("windows", env={DRAFT: "ROCM_ATTN"}), ROCM, lines=["0.23"]
        ),
        *cases("none named", Deployment("windows"), TRITON, lines=["0.23"]),
        *cases(
            "draft named",
            Deployment("windows", env=AITER | {DRAFT: "TRITON_ATTN"}),
            TRITON,
            lines=["0.18"],
            in_ci=["0.18"],
        ),
    ],
)
def test_a_draft_that_shares_the_targets_cache_shares_its_layout(deployment, backend):
    assert_serves_rightly(deployment)
    served, unguarded = deployment.serve(), deployment.serve(before=ignore_layouts)
    assert (served.shared, served.backends) == (True, (backend, backend))
    assert (unguarded.error, len(set(unguarded.backends))) == (None, 2)
    assert unguarded.answers != served.answers


@pytest.mark.parametrize(
    "deployment", cases("AITER", Deployment("windows", env=AITER), lines=["0.35"])
)
def test_later_releases_settle_on_one_layout_themselves(deployment):
    assert_serves_rightly(deployment)
    assert (deployment.serve().shared, deployment.serve().backends) == (True, (FA, UNIFIED))


@pytest.mark.parametrize(
    ("deployment", "backends"),
    [
        *cases(
            "fewer KV heads",
            Deployment("dense", "narrow", WORKSPACES, UNCHUNKED_ON_0_23),
            (FA, TRITON),
        ),
        # TRITON_ATTN's buffers are too small for it on 0.23.
        *cases(
            "wider heads",
            Deployment("dense", "wide", WORKSPACES, UNCHUNKED_ON_0_23),
            (FA, by_line(None, UNIFIED, TRITON)),
            lines=["0.23", "0.35"],
        ),
    ],
)
def test_a_draft_is_kept_from_a_workspace_that_is_sized_for_the_target(deployment, backends):
    assert_serves_rightly(deployment)
    assert deployment.serve().backends == backends
    if deployment.serve().runner == 2:  # The first takes each draft pass for a decode.
        unguarded = deployment.serve(before=ignore_the_drafts_shape)
        assert unguarded.backends == (FA, FA)
        assert "in extend_forward" in unguarded.error


@pytest.mark.parametrize(
    "deployment",
    cases("AITER", Deployment("dense", env=NO_UNIFIED), lines=["0.23"], in_ci=["0.23"]),
)
def test_the_second_runners_draft_is_kept_from_aiters_flash_attention(deployment):
    assert_serves_rightly(deployment)
    assert (deployment.serve().runner, deployment.serve().backends) == (2, (FA, TRITON))
    assert "seq_lens_cpu_upper_bound" in deployment.serve(before=ignore_the_runner).error


@pytest.mark.parametrize(
    "deployment",
    cases("AITER", Deployment("minimax-m3", "wide", AITER), lines=["0.35"]),
)
def test_layers_with_backends_of_their_own_keep_their_block_size(deployment):
    assert_serves_rightly(deployment)
    assert deployment.serve().backends == (UNIFIED, UNIFIED)
    assert "No common block size" in deployment.serve(before=ignore_unseen_layers).error


@pytest.mark.parametrize(
    ("deployment", "patch"),
    [
        *cases(
            "AITER",
            Deployment("mla", "mla", AITER),
            "aiter-mla-verify",
            lines=["0.18", "0.23"],
            in_ci=["0.23"],
        ),
        *cases("Triton", Deployment("mla", "mla"), "triton-mla-lengths", lines=["0.23"]),
    ],
)
def test_mla_verifies_wrongly_without_its_patch(deployment, patch):
    assert_serves_rightly(deployment)
    env = deployment.env | {"VLLM_ACCEL_DISABLE_PATCHES": patch}
    unpatched = replace(deployment, env=env).serve()
    assert unpatched.error is None
    assert unpatched.answers != deployment.serve().answers
