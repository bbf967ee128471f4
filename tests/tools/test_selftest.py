"""`vllm-accel selftest` on the host and the simulated cards, and with faults planted."""

import json
import os
import socket

import pytest

from tests.simulated import ascend
from tests.simulated.rocm_card import engine as rocm
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import IsolatedError, isolated
from vllm_accel.cli.main import main
from vllm_accel.tools import processes
from vllm_accel.tools.selftest import cases as all_cases
from vllm_accel.tools.selftest import serving
from vllm_accel.tools.selftest.report import CaseResult, markdown

slow, survey, every_line = pytest.mark.slow, pytest.mark.survey, pytest.mark.every_line


def prepare_ascend():
    from tests.simulated.ascend_card import device, operators

    operators.install()
    all_cases.in_traffic = lambda _: ()  # Each card has its own tests of those.
    device.NpuIsCpu.keeps_float32 = False


def shorten(replace=setattr):
    """The simulated AMD card runs its kernels in Triton's interpreter."""
    replace(all_cases, "in_traffic", lambda _: ())
    replace(serving, "PROMPT_LENGTHS", (9, 9))
    replace(serving, "NEW_TOKENS", 10)


MACHINES = {
    "host": (isolated, lambda: None, ()),
    "rocm": (rocm.on_card, shorten, ("--eager",)),
    # vllm-ascend 0.18 ignores the cache's size in bytes.
    "ascend": (ascend.on_card, prepare_ascend, ("--eager", "--num-gpu-blocks-override=32")),
}


@pytest.fixture
def selftest(tmp_path, monkeypatch, capsys):
    """Its processes are forks on that machine. `plant` is called in each, with the case's log."""

    def run(machine, *only, plant=lambda name: None):
        start, prepare, flags = MACHINES[machine]

        def call(function, *args, variables, log, timeout):
            def body():
                prepare()
                inspect_models_in_process()
                plant(log.stem)
                return function(*args)

            try:
                return start(body, env=variables)
            except IsolatedError as error:
                raise processes.ProcessFailure(str(error).splitlines()[-1]) from None

        monkeypatch.setattr(processes, "call", call)
        if prepare is shorten:
            shorten(monkeypatch.setattr)
        chosen = [f"--only={each}" for each in only]
        status = main(["selftest", "--json", f"--output={tmp_path}/report.md", *flags, *chosen])
        out = capsys.readouterr().out
        print(out)  # for failures
        cases = json.loads(out[out.rindex('{\n  "machine"') :])["cases"]
        return status, {each["case"]: (each["result"], each["detail"]) for each in cases}

    return run


@slow
@pytest.mark.parametrize(
    ("machine", "only"),
    [
        ("host", ("eagle3 on HOST_ATTN", "mtp on HOST_MLA, eager", "kernel: window")),
        ("host", ("eagle3 on dense in traffic, full graphs",)),
        ("ascend", ("eagle3 on",)),
        ("rocm", ("kernel: lookup", "kernel: non-causal")),
    ],
)
def test_a_sample_passes(selftest, machine, only):
    status, cases = selftest(machine, *only)
    assert (status, {result for result, _ in cases.values()}) == (0, {"passed"})
    assert len(cases) >= len(only)


@slow
@survey
@every_line
@pytest.mark.parametrize("machine", MACHINES)
def test_all_of_it_passes(selftest, machine):
    status, cases = selftest(machine)
    assert {name: detail for name, (result, detail) in cases.items() if result == "failed"} == {}
    assert status == 0
    assert sum(result == "passed" for result, _ in cases.values()) >= 8


def plant(case):
    import triton.language as tl

    from vllm_accel.kernels.verify import programs
    from vllm_accel.methods import aux_layers
    from vllm_accel.platforms.host.attention import HostAttentionImpl

    build, choose = HostAttentionImpl.__init__, aux_layers.choose

    def blurred(impl, heads, size, scale, *args, **kwargs):
        build(impl, heads, size, scale * 0.7, *args, **kwargs)

    programs.LOG2_E = tl.constexpr(1.0)
    if case == "plain-decoding":
        HostAttentionImpl.__init__ = blurred
    elif case == "ngram":
        os._exit(1)
    elif case.startswith("eagle3"):
        aux_layers.choose = lambda claims, depth, count, _, more: choose(
            claims, depth, count, (0, 2, 3), more
        )


@slow
def test_each_planted_fault_fails_its_own_row(selftest, tmp_path):
    only = "plain", "ngram", "eagle3 on HOST_ATTN, eager", "kernel: non-causal", "kernel: lookup"
    status, cases = selftest("host", *only, plant=plant)
    assert status == 1
    assert [name for name, (result, _) in cases.items() if result == "passed"] == [only[-1]]
    assert "tokens are not plain decoding's" in cases["plain decoding"][1]
    assert cases[only[2]][1].startswith("aux states differ")
    assert "1 passed, 4 failed" in (tmp_path / "report.md").read_text()


def test_the_report_tells_nothing_of_the_machine_and_holds_no_markup(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    monkeypatch.setattr(socket, "gethostname", lambda: "node-7")
    error = "no /home/me/a.so on node-7.corp (10.1.2.3) | `<b>` for hf_private at tcp://h:1\nend"
    *_, row = markdown({}, [CaseResult("a", "failed", error)]).splitlines()
    assert row == "| a | FAILED | `no PATH on HOST (ADDRESS) / '<b>' for *** at URL end` |"


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path, capsys):
    assert main(["selftest", "--output", str(tmp_path / "none/report.md")]) == 2
    assert "cannot be written" in capsys.readouterr().err
