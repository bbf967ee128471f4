"""Every `vllm serve` script in vllm-ascend's tutorials is read as bash reads it, and checked."""

import os
from functools import cache
from unittest import mock

import pytest

from tests.simulated.ascend import on_ascend
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.tools import bash
from tests.tools.check import published, tutorials
from vllm_accel.tools import pasted

pytestmark = [
    pytest.mark.slow,
    pytest.mark.every_line,
    pytest.mark.skipif(LINE == "0.18", reason="its tutorials are not surveyed"),
]

COUNT = {"0.35": 304, "0.23": 204}
# A space follows a backslash, so a shell drops the flags after it.
CUT_OFF = {"0.23": ["Qwen-VL-Dense:234", "Qwen-VL-Dense:265", "Qwen-VL-Dense:295"]}
# These have "..." in place of some flags.
FRAGMENTS = {"0.35": ["MiniMax-M3:2667", "MiniMax-M3:2699", "SigLIP2:533"]}
# --data-parallel-rank is given, but there is only one rank.
ONE_RANK = "data_parallel_external_lb"
# Stock vllm-ascend refuses these too, with an error that has this word.
FAULTY = {
    "0.35": {
        "DeepSeek-V4-Flash:426": ONE_RANK,
        "DeepSeek-V4-Flash:1232": ONE_RANK,
        "GLM5.3-Flash:614": ONE_RANK,
        "Qwen3.5-397B-A17B:1024": ONE_RANK,
        "Qwen3-Dense:519": "weight_prefetch_config",
    },
    "0.23": {
        "Kimi-K2.6:541": "max_num_batched_tokens",
        "Qwen2.5-Math-RM-72B:66": "--task",
        **{f"Qwen3.5-27B-Qwen3.6-27B:{line}": "Non-MoE" for line in (565, 630)},
        # They are for an image of their own.
        **{f"Kimi-K3:{line}": "kimi_k3" for line in (168, 220, 351, 429, 554, 618)},
    },
}
# vLLM cannot build their configs without the vendor's package, and `check` says so.
UNCHECKED_PAGES = {"0.35": ["Qwen4-35B-A3B", "Dots3-Note"]}
# Each needs another of the stand-ins for the server's machine.
SAMPLE = {
    "0.35": [
        *("DeepSeek-V4.1-Flash:1260", "DeepSeek-V4.1-Flash:774", "Kimi-K3.1-Pro:188"),
        *("Qwen3.5-27B-Qwen3.6-27B:180", "Qwen4-35B-A3B:163", "Qwen3-Dense:519"),
    ],
    "0.23": ["suffix_speculative_decoding:80", "Kimi-K2.6:541"],
}


@cache
def scripts():
    return {script.name: script for script in tutorials.scripts(LINE)}


def read(script):
    with mock.patch.dict(os.environ, script.environment, clear=True):
        return pasted.read([script.text, *script.arguments])


def small(action, root, script, *others):
    command = read(script)
    return action(root, f"{script.page} {command.target}", command, *others)


def checked(root, chosen):
    return {each.name: small(published.checked, root, each, each.chip) for each in chosen}


def verdict(report):
    if report.status:
        return "refused"
    return "passes" if report.memory else "unchecked"


def expected(script):
    if script.name in (*FRAGMENTS.get(LINE, ()), *FAULTY[LINE]):
        return "refused"
    return "unchecked" if script.page in UNCHECKED_PAGES.get(LINE, ()) else "passes"


def test_each_script_is_read_as_bash_reads_it():
    assert len(scripts()) == COUNT[LINE]
    for name, script in scripts().items():
        words, variables = bash.started(script.text, script.environment, script.arguments)
        if name in CUT_OFF.get(LINE, ()):
            assert words[-1] == " "
            with pytest.raises(pasted.UsageError, match="cut off"):
                read(script)
            continue
        command = read(script)
        assert ["serve", *filter(None, [command.target]), *command.flags] == words, name
        differing = variables.items() ^ (script.environment | command.variables).items()
        assert {f"${variable}" for variable, _ in differing} <= set(command.left_out), name


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.survey)])
def test_each_script_passes_on_a_small_model(whole, tmp_path):
    names = scripts().keys() - CUT_OFF.get(LINE, ()) if whole else SAMPLE[LINE]
    reports = isolated(checked, tmp_path, [scripts()[name] for name in sorted(names)])
    surprises = [
        f"{name}: {verdict(report)}: {getattr(report, 'problems', report.err)}"
        for name, report in reports.items()
        if verdict(report) != expected(scripts()[name])
    ]
    assert not surprises, "\n".join(surprises)


@pytest.mark.survey
def test_vllm_ascend_refuses_the_scripts_that_check_refuses(tmp_path):
    """Their faults are the same on any chip."""
    faulty = {
        name: small(published.with_small_models, tmp_path, scripts()[name]) for name in FAULTY[LINE]
    }
    refusals = on_ascend(published.vendors_refusals, faulty)
    assert {
        n: refusals[n] for n, word in FAULTY[LINE].items() if word not in str(refusals[n])
    } == {}
