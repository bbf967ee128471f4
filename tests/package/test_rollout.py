"""Runs the commands of docs/operations.md, and tests the alert rules."""

import json
import math
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import yaml

from tests.package.test_install import SERVE_A_TINY_MODEL
from tests.runtime.watch.exported import break_even_in, samples_of, verdict_in
from tests.runtime.watch.test_served import UNTUNED, chat
from tests.simulated.cases import platform_name
from tests.simulated.rocm import on_rocm
from tests.support import drafts, targets
from tests.support.engines import inspect_models_in_process
from tests.support.generated import ROOT
from tests.support.isolated import isolated
from tests.support.prometheus import path_with_prometheus
from tests.support.server import serve
from tests.tools.support import SMOL, SMOL_DRAFT, tiny_flags
from tests.tools.tune.test_tune import forked
from vllm_accel.cli.main import main
from vllm_accel.plan import render
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.verdict import Verdict
from vllm_accel.tools import processes

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/operations.md").read_text()
BLOCKS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
# A command that is added to the page stops this line, until it has a test.
CURL, WHEELS, CHECK, SELFTEST, REPORT, SERVE, PROMTOOL, TUNE, RESULTS, OFF, UNINSTALL = BLOCKS
[RUN] = re.findall(r"(?m)^RUN (.*)", PAGE)
USUAL_PLAN = render.labels(Plan("MI300X", method="eagle3"))


def shell(line, *before, cwd=ROOT, **env):
    command = [*before, "/bin/sh", "-c", line]
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    print(done.stdout, done.stderr)  # for failures
    return done


def expanded(line, **env):
    """The variables that a shell would set, and the words after the program's name."""
    words = shell(f"printf '%s\\0' {line}", **env).stdout.split("\0")[:-1]
    count = next(place for place, word in enumerate(words) if "=" not in word)
    return dict(word.split("=", 1) for word in words[:count]), words[count + 1 :]


def run(words):
    with redirect_stdout(StringIO()) as out:
        return main(words), out.getvalue()


@pytest.fixture
def tiny(tmp_path):
    """The page's variables for a tiny target, and the flags that it is served with."""
    target = targets.tiny("llama")
    config = drafts.draft(tmp_path / "draft", target).speculative_config()
    texts = [(" " * n).join(map(str, prompt)) for n in (1, 2, 3) for prompt in target.prompts]
    (tmp_path / "prompts").write_text("\n".join(texts))
    named = {"MODEL": target.path, "TUNED": tmp_path / "tuned", "PROMPTS": tmp_path / "prompts"}
    env = {name: str(value) for name, value in named.items()} | {"SPECULATIVE": json.dumps(config)}
    return env, [*tiny_flags(tmp_path / "tokenizer"), "--max-model-len", "32"]


def test_the_image_builds_with_no_network_and_the_plugin_comes_out_again(tmp_path, tiny):
    assert shell(WHEELS.replace("./dev", str(ROOT / "dev")), cwd=tmp_path).returncode == 0
    assert all(each.name.endswith("-none-any.whl") for each in (tmp_path / "wheels").iterdir())
    image = tmp_path / "image"
    subprocess.run([sys.executable, "-m", "venv", image], check=True)
    # A network namespace where one may be made, and else a proxy that does not listen.
    cut_off = ["unshare", "-rn"] if shell("unshare -rn true").returncode == 0 else []
    env = dict.fromkeys(["http_proxy", "https_proxy"], "http://127.0.0.1:9")
    env |= {"PATH": f"{image}/bin:{os.defpath}", "PIP_RETRIES": "0"}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": ""}

    def inside(line):
        return shell(line.replace("/wheels", "wheels"), *cut_off, cwd=tmp_path, no_proxy="", **env)

    assert inside("pip download --no-cache-dir wrapt").returncode != 0
    ended = inside(RUN)
    assert ("Successfully installed" in ended.stdout, ended.returncode) == (True, 1)
    assert "vllm is not installed" in ended.stdout
    for command in ("check m", "results", "selftest", "demo", "tune m", "calibrate m --draft d"):
        ended = inside(f"vllm-accel {command}")
        assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), command

    (packages,) = image.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert inside(RUN).returncode == 0
    program = [image / "bin/python", "-c", SERVE_A_TINY_MODEL, ROOT, tiny[0]["SPECULATIVE"]]
    in_one_process = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    log = subprocess.check_output(program, cwd=tmp_path, env=in_one_process, text=True)
    assert "runs on torch alone, which is slower" in log
    assert inside(UNINSTALL).returncode == 0
    assert not list(packages.glob("vllm_accel*"))


def test_the_command_is_checked(tiny):
    _, words = expanded(CHECK, **tiny[0])
    status, printed = isolated(run, [*words, "--dtype", "float16"])
    assert (status, "MI300X" in printed) == (0, True)


@pytest.mark.parametrize(("faulty", "summary"), [(False, "1 passed, 0"), (True, "0 passed, 1")])
def test_the_card_is_tested(tmp_path, monkeypatch, faulty, summary):
    def on_this_card(function, *args):
        import triton.language as tl

        from vllm_accel.kernels.verify import programs

        if faulty:
            programs.LOG2_E = tl.constexpr(1.0)
        return function(*args)

    monkeypatch.setattr(processes, "call", partial(forked, on_this_card))
    monkeypatch.chdir(tmp_path)
    assert run([*expanded(SELFTEST)[1], "--only", "kernel: non-causal"])[0] == faulty
    assert f"{summary} failed" in Path("vllm-accel-selftest.md").read_text()


def served(line, env, flags, then):
    inspect_models_in_process()
    variables, (_, *words) = expanded(line, **env)
    with serve(*words, *flags, env=variables, forked=True) as server:
        return then(server)


def test_report_mode_only_says_what_it_would_do(tiny):
    def look(server):
        return server.log(), server.get("/metrics")

    log, metrics = isolated(served, REPORT, *tiny, look, env=expanded(REPORT)[0])
    assert "Would" in log
    assert "vllm-accel's plan:" not in log
    assert samples_of(metrics, "vllm:accel_plan_info")[0].labels["applied"] == "no"


def test_the_right_layers_are_healthy_under_a_light_load_and_never_blamed_under_a_heavy_one():
    def watched(server):
        chat(server, at_once=1, length=36)
        light = shell(CURL, SERVER=server.url, no_proxy="127.0.0.1").stdout
        chat(server, at_once=16, length=40)  # A verdict takes 256 steps of a request.
        return light, server.get("/metrics"), server.log()

    config = {"method": "eagle3", "model": str(SMOL_DRAFT), "num_speculative_tokens": 2}
    env = {"MODEL": SMOL, "SPECULATIVE": json.dumps(config)}
    flags = "--max-model-len", "256"
    light, heavy, log = isolated(served, SERVE, env, flags, watched, env=UNTUNED)
    assert verdict_in(light) == ["healthy"]
    assert list(break_even_in(heavy)) == ["upper_bound"]
    assert "Likely causes" not in log
    [plan] = samples_of(light, "vllm:accel_plan_info")
    assert (plan.labels["method"], plan.labels["target_backend"]) == ("eagle3", "HOST_ATTN")


def test_a_server_would_use_what_was_tuned(tiny, monkeypatch):
    env, flags = tiny
    variables, results = expanded(RESULTS, **env)
    assert isolated(run, [*results, *flags], env=variables)[0] == 1
    monkeypatch.setattr(processes, "call", forked)
    quick = {"VLLM_ACCEL_ATTENTION_BACKEND": "HOST_ATTN", "VLLM_ACCEL_DRAFT_LOOKUP": "off"}
    for name, value in (expanded(TUNE, **env)[0] | quick).items():
        monkeypatch.setenv(name, value)
    sizes = "--draft-lengths=3", "--concurrency=1", "--input-len=8"
    assert run([*expanded(TUNE, **env)[1], *flags, *sizes])[0] == 0
    status, printed = isolated(run, [*results, *flags], env=variables)
    assert (status, "This server uses it." in printed) == (0, True)


def test_with_the_plugin_off_a_card_has_vllms_own_platform():
    """Without a card, vLLM alone would not start."""
    assert on_rocm(platform_name, env=expanded(OFF)[0]).startswith("vllm.platforms.rocm")


@dataclass(frozen=True)
class Replica:
    """Counters are given by what they gain in a minute."""

    verdict: str = "healthy"
    speed_up: float = 1.5
    first_tokens: int = 70
    requests: int = 1
    steps: tuple = ((3, "inside", 95), (3, "outside", 5))
    plan: dict = field(default_factory=dict)

    def series(self):
        for verdict in Verdict:
            yield f'accel_draft_verdict{{verdict="{verdict.value}",', verdict.value == self.verdict
        plan = "".join(f'{name}="{value}",' for name, value in (USUAL_PLAN | self.plan).items())
        yield f"accel_plan_info{{{plan}", 1
        yield "accel_speed_up{", self.speed_up
        yield "num_requests_running{", self.requests
        drafts = sum(count for length, _, count in self.steps if length)
        yield "spec_decode_num_drafts_total{", drafts
        first_tokens = drafts * self.first_tokens / 100
        yield 'spec_decode_num_accepted_tokens_per_pos_total{position="0",', first_tokens
        for length, graph, count in self.steps:
            yield f'accel_decode_steps_total{{draft_length="{length}",graph="{graph}",', count


UNDRAFTED = (0, "inside", 95), (1, "inside", 5)
# Each replica, with the alerts that fire for it.
FLEET = {
    "usual": (Replica(), ""),
    "idle": (Replica(requests=0, steps=((0, "inside", 0), (3, "outside", 0))), ""),
    "eager": (Replica(steps=((3, "unknown", 100), (3, "outside", 0))), ""),
    "unmeasured": (Replica("unmeasured", math.nan, requests=64), ""),
    "busy under auto": (Replica(speed_up=1, requests=64, steps=UNDRAFTED), ""),
    "a little worse": (Replica(first_tokens=62), ""),
    "another card": (Replica(plan={"device": "MI355X"}), ""),
    "tuned alone": (Replica(plan={"tuned": "yes"}), "ReplicaHasOddPlan"),
    "worse": (Replica(first_tokens=55), "ReplicaAcceptsLess"),
    "collapsed": (Replica("collapsed", first_tokens=2), "DraftCollapsed ReplicaAcceptsLess"),
    "slower": (Replica("under_break_even", 0.9), "DraftUnderBreakEven"),
    "far slower": (
        Replica("under_break_even", 0.7),
        "DraftUnderBreakEven SpeculationCostsThroughput",
    ),
    "undrafted": (Replica(speed_up=1, steps=UNDRAFTED), "DraftUnused"),
    "no graphs": (Replica(steps=((3, "inside", 80), (3, "outside", 20))), "StepsOutsideGraphs"),
}


def test_each_alert_fires_for_the_replicas_that_deserve_it(tmp_path):
    path, rules = path_with_prometheus(), ROOT / "deploy/alerts.yml"
    assert shell(PROMTOOL, PATH=path).returncode == 0
    given, firing = [], []
    for name, (replica, alerts) in FLEET.items():
        labels = f'job="llm",model_name="m",engine="0",instance="{name}"'
        for start, value in replica.series():
            values = f"0+{value}x90" if "_total" in start else f"{float(value)} " * 90
            given.append({"series": f"vllm:{start}{labels}}}", "values": values.strip()})
        firing += [f'{{alertname="Vllm{alert}",instance="{name}"}}' for alert in alerts.split()]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    samples = [{"labels": labels, "value": 1} for labels in firing]
    expected = [{"expr": query, "eval_time": "80m", "exp_samples": samples}]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": expected}
    (tmp_path / "t.yml").write_text(yaml.dump({"rule_files": [str(rules)], "tests": [test]}))
    assert shell("promtool test rules t.yml", cwd=tmp_path, PATH=path).returncode == 0
    assert all(alert in str(firing) for alert in re.findall(r"alert: (\w+)", rules.read_text()))
    assert all(label in rules.read_text() for label in USUAL_PLAN)
