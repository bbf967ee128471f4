"""Faults that show only in a running engine, once vLLM has loaded the draft and its cache.

Each case is served again without the rule or the patch that guards it, and must then fail.
"""

from dataclasses import replace

import pytest

from tests.platforms.rocm.deployments import (
    AITER,
    FA,
    TRITON,
    TRITON_MLA,
    UNCHUNKED_ON_0_23,
    UNIFIED,
    Deployment,
    assert_serves_rightly,
    by_line,
    cases,
    without,
)

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

NO_UNIFIED = AITER | {"VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION": "0"}
FIRST_RUNNER = {"VLLM_USE_V2_MODEL_RUNNER": "0"}  # It withholds the target's flag from the draft.
WORKSPACES = NO_UNIFIED | by_line({}, FIRST_RUNNER, {})  # The second fails sooner: see below.


def ignore_the_drafts_shape():
    from vllm.v1.attention.backends import rocm_aiter_fa

    from vllm_accel.platforms.rocm import rules

    rules.RULES = [rule for rule in rules.RULES if "a draft w" not in rule.meaning]
    gather = rocm_aiter_fa.cp_mha_gather_cache

    def checked(key_cache, value_cache, key, **others):
        """Upstream may go on silently, and attend to a head that nothing wrote."""
        assert key.shape[1:] == key_cache.shape[2:], "the workspace has other heads"
        gather(key_cache, value_cache, key, **others)

    rocm_aiter_fa.cp_mha_gather_cache = checked


def ignore_the_runner():
    from vllm_accel.platforms.rocm import rules

    rules.RULES = [rule for rule in rules.RULES if "runner" not in rule.meaning]


def ignore_unseen_layers():
    from vllm_accel.selection.options import BlockSizes

    BlockSizes.covers = lambda *_: True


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


AITER_MLA_EAGER, TRITON_MLA_ASYNC = Deployment("mla", "mla", AITER), Deployment("mla", "mla")


@pytest.mark.parametrize(
    ("deployment", "patch"),
    [
        *cases(
            "AITER", AITER_MLA_EAGER, "aiter-mla-verify", lines=["0.18", "0.23"], in_ci=["0.23"]
        ),
        *cases("Triton", TRITON_MLA_ASYNC, "triton-mla-lengths", lines=["0.23"]),
    ],
)
def test_mla_verifies_wrongly_without_its_patch(deployment, patch):
    assert_serves_rightly(deployment)
    unpatched = deployment.serve(before=without(patch))
    assert unpatched.error is None
    assert unpatched.answers != deployment.serve().answers


def disabled(deployment, patch):
    return replace(deployment, env=deployment.env | {"VLLM_ACCEL_DISABLE_PATCHES": patch})


@pytest.mark.parametrize("deployment", cases("AITER", AITER_MLA_EAGER, lines=["0.18", "0.23"]))
def test_with_its_patch_disabled_aiters_mla_gives_way(deployment):
    served = disabled(deployment, "aiter-mla-verify").serve()
    assert (served.error, served.backends) == (None, (TRITON_MLA, TRITON_MLA))
    assert served.answers == deployment.checkpoints[0].answers


@pytest.mark.parametrize(
    "deployment", cases("Triton", TRITON_MLA_ASYNC, lines=["0.23"], in_ci=["0.23"])
)
def test_with_its_patch_disabled_tritons_mla_is_refused(deployment):
    assert "Pass --no-async-scheduling." in disabled(deployment, "triton-mla-lengths").serve().error


@pytest.mark.parametrize(
    ("deployment", "patch"),
    [
        *cases("MLA", TRITON_MLA_ASYNC, "triton-mla-lengths", lines=["0.23"]),
        *cases(
            "no draft",
            Deployment("windows", None),
            "rocm-attn-window",
            lines=["0.23"],
            in_ci=["0.23"],
        ),
    ],
)
def test_under_vllms_own_platform_a_backend_without_its_patch_is_refused(deployment, patch):
    env = {"VLLM_PLUGINS": "accel", "VLLM_ACCEL_PLATFORM": "off"}
    served = disabled(replace(deployment, env=env), patch).serve(stock=True)
    assert served.platform == "vllm.platforms.rocm"
    assert f"without the patch {patch}" in served.error
