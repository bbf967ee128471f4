"""The variables hold on the host as they do on a card."""

import pytest

from tests.simulated.cases import Case, run_cases
from tests.support.isolated import isolated
from vllm_accel import settings

pytestmark = pytest.mark.slow

HOST, VERIFY = "HostAttentionBackend", "AccelVerifyBackend"
TARGET, DRAFT = settings.ATTENTION_BACKEND.name, settings.DRAFT_ATTENTION_BACKEND.name
OLD = settings.LEGACY_ATTENTION_BACKEND.name
CASES = {
    "default": Case("mla"),
    "draft": Case(env={DRAFT: "accel_verify"}),
    "old": Case(env={OLD: "TRITON_ATTN"}),
    "misspelt": Case(env={TARGET: "HOST_ATN"}),
    "unfit": Case(env={TARGET: "HOST_MLA"}),
    "fp8": Case(draft=None, args={"kv_cache_dtype": "fp8"}),
    "fp8 in Triton": Case(draft=None, args={"kv_cache_dtype": "fp8"}, env={TARGET: "ACCEL_VERIFY"}),
    "all set": Case(
        args={"fail_on_environ_validation": True},
        env={variable.name: "" for variable in settings.VARIABLES},
    ),
}


def examine():
    from vllm.ray.ray_env import get_env_vars_to_copy

    from tests.simulated.cases import as_a_new_process

    found = run_cases(CASES)
    with as_a_new_process(CASES["all set"].env):
        return found | {"copied to Ray": get_env_vars_to_copy()}


@pytest.fixture(scope="module")
def outcomes():
    return isolated(examine)


def test_the_default_suits_the_layer(outcomes):
    assert outcomes["default"].backends == ("HostMLABackend", HOST)


def test_the_draft_can_differ_from_a_target_of_the_same_shape(outcomes):
    assert outcomes["draft"].backends == (HOST, VERIFY)


def test_it_cannot_without_the_patch():
    env = {"VLLM_ACCEL_DISABLE_PATCHES": "draft-backend"}
    assert isolated(run_cases, {"": CASES["draft"]}, env=env)[""].backends == (HOST, HOST)


def test_the_old_variable_only_warns(outcomes):
    assert outcomes["old"].backends == (HOST, HOST)
    assert any("names 'TRITON_ATTN'" in line for line in outcomes["old"].warnings)


@pytest.mark.parametrize("name", ["misspelt", "unfit"])
def test_a_wrong_name_stops_start_up(outcomes, name):
    assert outcomes[name].failed_in == "config"
    assert "These would work: HOST_ATTN." in outcomes[name].error


def test_vllm_knows_our_variables_and_copies_them_to_ray_workers(outcomes):
    assert outcomes["all set"].error is None
    assert {variable.name for variable in settings.VARIABLES} <= outcomes["copied to Ray"]


def test_an_fp8_cache_is_refused_unless_a_backend_that_has_one_is_named(outcomes):
    assert "cannot keep a KV cache in fp8, so leave out --kv-cache-dtype" in outcomes["fp8"].error
    assert outcomes["fp8 in Triton"].target == VERIFY
