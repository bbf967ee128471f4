"""The plan for each method, from `check` and from start-up on the simulated platforms."""

import json
import shlex
from dataclasses import replace

import pytest

from tests.methods import deployments
from tests.methods.deployments import ASCEND, ROCM, WITH_DFLASH, WITH_DSPARK, Deployment
from tests.simulated.machine import once
from tests.support.isolated import isolated
from tests.support.line import LINE, by_line
from tests.tools.check import record
from tests.tools.check.running import check
from tests.tools.check.test_same_as_start_up import differences, start_up

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
CARDS = {"rocm": ("gfx942", ROCM), "ascend": ("A3", ASCEND)}
TOLD = {
    "eagle3": Deployment("dense", None, None, "eagle3"),
    "draft_model": Deployment("dense", None, None, "small"),
    "mtp": Deployment("moe", "mtp", None),
    **(
        {"dflash": Deployment("dense", None, None, "blocks", deployments.FEW)}
        if WITH_DFLASH
        else {}
    ),
    **({"dspark": Deployment("dense", None, None, "markov")} if WITH_DSPARK else {}),
}
OTHERS = {
    "itself": Deployment("small", None, None, "small"),
    "nothing": Deployment("dense", None, None),
    "plain": replace(TOLD["mtp"], method="ngram"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    deployments.write_checkpoints(folder := tmp_path_factory.mktemp("checkpoints"))
    return folder


def check_all(root):
    def run(each, arch):
        target, draft, flags = each.arguments(root)
        return check(target, draft, "--device", arch, *flags, env=each.env)

    groups = CARDS | {"told": ("gfx942", TOLD | OTHERS)}
    return {
        group: {name: run(each, arch) for name, each in named.items()}
        for group, (arch, named) in groups.items()
    }


@once
def checked(root):
    return isolated(check_all, root)


def said(report):
    return [each["id"] for each in report.findings if each["severity"] != "note"]


def backends(report):
    return tuple(each["name"] for each in report.backends.values())


@pytest.mark.parametrize("vendor", CARDS)
def test_start_up_does_what_check_says(vendor, root):
    arch, named = CARDS[vendor]
    every = list(named.values())
    started, device = record.on_the_simulated_platform(vendor, arch, start_up, root, every)
    pairs = zip(named, started, strict=True)
    found = {name: list(differences(s, checked(root)[vendor][name], device)) for name, s in pairs}
    assert {name: each for name, each in found.items() if each} == {}


@pytest.mark.parametrize("vendor", CARDS)
def test_the_published_recipes_pass(vendor, root):
    reports = checked(root)[vendor]
    assert {name: reports[name].problems for name in reports if "recipe" in name} == {
        name: [] for name in CARDS[vendor][1] if "recipe" in name
    }


def on(v35, v23, v18=None):
    return by_line({"0.35": v35, "0.23": v23, "0.18": v18})


ROCM_ATTN, TRITON, FA = "ROCM_ATTN", "TRITON_ATTN", "ROCM_AITER_FA"
UNIFIED = "ROCM_AITER_UNIFIED_ATTN"
CHOICES = {
    "mtp": on((TRITON, TRITON), (TRITON, ROCM_ATTN), (TRITON, TRITON)),
    "mtp, named": on((ROCM_ATTN, ROCM_ATTN), (ROCM_ATTN, ROCM_ATTN), (ROCM_ATTN, ROCM_ATTN)),
    "mtp, our variable": (TRITON, TRITON),
    "Hy3 recipe": on((FA, UNIFIED), (FA, UNIFIED), (FA, FA)),
    "hybrid": on((UNIFIED, UNIFIED), (UNIFIED, UNIFIED), (FA, FA)),
    "ngram": on((TRITON,), (ROCM_ATTN,), (TRITON,)),
    "draft model": on((FA, ROCM_ATTN), (FA, ROCM_ATTN), (FA, FA)),
    "Muse-Glimmer recipe": (FA, FA),  # AITER's unified attention is causal.
    "dflash": on((TRITON, TRITON), (TRITON, ROCM_ATTN)),
    "windowed": on((TRITON, TRITON), (TRITON, ROCM_ATTN)),
    "adaptive": (UNIFIED, FA),
}


@pytest.mark.parametrize("name", [name for name in CHOICES if name in ROCM])
def test_the_backends_suit_the_method(name, root):
    assert backends(checked(root)["rocm"][name]) == CHOICES[name]


FINDINGS = {
    "rocm": {
        "no head": "mtp-head-missing",
        "head dropped": "mtp-head-missing",
        "head in bf16": "mtp-head-unquantised",
        "head spared": None,
        "head in fp8": None,
        "ngram on a hybrid": on(None, "lookup-corrupts-state", "lookup-corrupts-state"),
        "too deep": "aux-layers-unavailable",
        "dflash as eagle3": "draft-method",
        "eagle3 as dflash": "draft-method",
        "not parallel": "draft-not-parallel",
        "small budget": on(None, "token-budget"),
        "Kimi-K3 recipe": "draft-block-exceeded",
    },
    "ascend": {
        "too long": "ascend-draft-length",
        "FlashComm": on(None, "ascend-flashcomm-graphs", "ascend-flashcomm-graphs"),
        "rotated": None,
    },
}


@pytest.mark.parametrize(
    ("vendor", "name"), [(v, name) for v in CARDS for name in FINDINGS[v] if name in CARDS[v][1]]
)
def test_what_cannot_work_is_said_first(vendor, name, root):
    wanted = FINDINGS[vendor][name]
    if name == "no head" and LINE < "0.35":  # They refuse the method by the config alone.
        wanted = "vllm-refuses"
    assert said(checked(root)[vendor][name])[:1] == ([wanted] if wanted else [])


@pytest.mark.parametrize("method", TOLD)
def test_check_tells_the_method_and_a_length_from_the_checkpoint(method, root):
    report = checked(root)["told"][method]
    assert (report.method, report.problems) == (method, [])
    config = json.loads(shlex.split(report.command)[-1])
    length = {"mtp": 1, "dflash": 15, "dspark": 5}.get(method, 3)
    assert (config["method"], config["num_speculative_tokens"]) == (method, length)
    if method in ("dflash", "dspark"):
        assert report.aux_layers["ids"] == [2, 10]
        assert report.layout == ("fill-in" if method == "dflash" else "anchor-first")


def test_check_counts_a_head_once_and_nothing_for_ngram(root):
    with_head, plain = (checked(root)["told"][name].memory for name in ("mtp", "plain"))
    assert (with_head["weights_gib"], plain["weights_gib"]) == (4, 2)


def test_check_takes_a_target_alone_and_no_copy_of_it_as_a_draft(root):
    nothing, itself = (checked(root)["told"][name] for name in ("nothing", "itself"))
    assert (nothing.status, nothing.method, nothing.mtp_head) == (0, None, False)
    assert itself.status == 1
