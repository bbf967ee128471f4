"""AMD's speculating recipes in vllm-project/recipes pass `check` on small models of their kinds."""

import json

import pytest

from tests.support.isolated import isolated
from tests.tools.check import published
from vllm_accel.tools import pasted

pytestmark = pytest.mark.slow


def speculating(method, tokens, **others):
    config = {"method": method, "num_speculative_tokens": tokens, **others}
    return f"--speculative-config '{json.dumps(config)}'"


DOTTED = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 5"
# The card, the variables beside VLLM_ROCM_USE_AITER, the flags, and the method that must result.
RECIPES = {
    "GLM-5.2": ("mi300x", "", f"--kv-cache-dtype fp8_e4m3 {DOTTED}", "mtp"),
    "Hy3": (
        "mi300x",
        "VLLM_ROCM_USE_AITER_MHA=1 VLLM_ROCM_USE_AITER_MOE=0",
        speculating("mtp", 2),
        "mtp",
    ),
    "DeepSeek-V4-Pro": (
        "mi355x",
        "",
        speculating("dspark", 7, draft_sample_method="probabilistic"),
        "dspark",
    ),
    "Kimi-K3": (
        "mi355x",
        "VLLM_USE_BREAKABLE_CUDAGRAPH=0",
        speculating("dspark", 8, model="draft", rejection_sample_method="block"),
        "dspark",
    ),
    "Muse-Glimmer": ("mi300x", "", speculating("dflash", 15, model="draft"), "dflash"),
}


def checked(root):
    reports = {}
    for name, (card, variables, flags, _) in RECIPES.items():
        script = f"export VLLM_ROCM_USE_AITER=1 {variables}\nvllm serve {name} -tp 8 {flags}"
        reports[name] = published.checked(root, name, pasted.read([script]), card)
    return reports


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return isolated(checked, tmp_path_factory.mktemp("recipes"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes(reports, name):
    report = reports[name]
    assert (report.problems, report.method) == ([], RECIPES[name][-1])
    assert report.backends["target"]["name"]
    assert report.memory["fits"]
