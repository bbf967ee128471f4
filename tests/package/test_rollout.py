"""Runs the commands of docs/operations.md, and checks the alert rules and the dashboard."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import yaml

from tests.package.test_install import SERVE_A_TINY_MODEL
from tests.runtime.watch.test_watch import chat, samples_of, verdict_in
from tests.simulated.cases import platform_name
from tests.simulated.rocm import on_rocm
from tests.support import drafts, targets
from tests.support.cache import built_once
from tests.support.engines import inspect_models_in_process
from tests.support.generated import ROOT
from tests.support.isolated import isolated
from tests.support.server import serve
from tests.tools.support import SMOL, SMOL_DRAFT, tiny_flags
from tests.tools.tune.test_tune import forked
from vllm_accel.cli.main import main
from vllm_accel.plan import render
from vllm_accel.plan.plan import Plan
from vllm_accel.runtime.watch.metrics import COUNTERS
from vllm_accel.tools import processes

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/operations.md").read_text()
BLOCKS = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
# A command that is added to the page stops this line, until it has a test.
CURL, WHEELS, CHECK, SELFTEST, REPORT, SERVE, PROMTOOL, TUNE, RESULTS, OFF, UNINSTALL = BLOCKS
[RUN] = re.findall(r"(?m)^RUN (.*)", PAGE)
DASHBOARD = json.loads((ROOT / "deploy/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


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
    mode, _ = expanded(REPORT)
    log = isolated(served, REPORT, *tiny, lambda server: server.log(), env=mode)
    assert "Would" in log
    assert "vllm-accel's plan:" not in log


def test_a_replica_with_the_right_layers_is_healthy_and_has_every_metric():
    def watched(server):
        chat(server)
        ours = shell(CURL, SERVER=server.url, no_proxy="127.0.0.1").stdout
        return ours, server.get("/metrics"), server.log()

    config = {"method": "eagle3", "model": str(SMOL_DRAFT), "num_speculative_tokens": 2}
    env = {"MODEL": SMOL, "SPECULATIVE": json.dumps(config)}
    untuned = {"VLLM_ACCEL_TUNING_DIR": os.devnull}
    flags = "--max-model-len", "256"
    ours, metrics, log = isolated(served, SERVE, env, flags, watched, env=untuned)
    assert (verdict_in(ours), "[watch.py" in log) == (["healthy"], False)
    [plan] = samples_of(ours, "vllm:accel_plan_info")
    assert (plan.labels["method"], plan.labels["target_backend"]) == ("eagle3", "HOST_ATTN")
    texts = PAGE, (ROOT / "deploy/alerts.yml").read_text(), json.dumps(DASHBOARD)
    named = set(re.findall(r"vllm:[a-z]+_\w+", "".join(texts))) - {
        f"{each}_total" for each in COUNTERS
    }
    assert {name for name in named if not re.search(rf"(?m)^{name}(_sum)?\{{", metrics)} == set()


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


@pytest.fixture(scope="module")
def promtool():
    """PATH, with promtool on it."""
    if shutil.which("promtool"):
        return {}

    def fetch(folder):
        folder.mkdir()
        if shell(
            "apt-get download prometheus && dpkg -x *.deb . && rm *.deb", cwd=folder
        ).returncode:
            pytest.skip("Install promtool, or update apt's lists so that it can be fetched.")

    return {"PATH": f"{built_once('promtool', 'Debian', fetch)}/usr/bin:{os.environ['PATH']}"}


def test_the_rules_and_the_dashboards_queries_are_valid(promtool, tmp_path):
    assert shell(PROMTOOL, **promtool).returncode == 0
    rules = [
        {"record": f"query:{place}", "expr": query.replace("$__rate_interval", "5m")}
        for place, query in enumerate(QUERIES)
    ]
    (tmp_path / "r.yml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    assert shell("promtool check rules r.yml", cwd=tmp_path, **promtool).returncode == 0


def test_each_alert_fires_for_the_odd_replica_alone(promtool, tmp_path):
    def series(metric, value, instance, **labels):
        labels |= {"job": "llm", "model_name": "m", "instance": instance}
        pairs = ",".join(f'{name}="{each}"' for name, each in labels.items())
        return {"series": f"vllm:accel_{metric}{{{pairs}}}", "values": f"{value}x90"}

    usual = render.labels(Plan("MI300X", method="eagle3"))
    fleet = {"a": ("healthy", 2.4), "b": ("healthy", 2.3), "c": ("under_break_even", 2.2)}
    given = [series("plan_info", 1, "e", **usual | {"device": "MI355X"})]
    for name, (verdict, length) in (fleet | {"d": ("collapsed", 1.0)}).items():
        given.append(
            series("plan_info", 1, name, **usual | ({"tuned": "yes"} if name == "b" else {}))
        )
        given.append(series("acceptance_length", length, name))
        verdicts = ("healthy", "under_break_even", "collapsed")
        given += [series("draft_verdict", int(v == verdict), name, verdict=v) for v in verdicts]
    firing = {
        "VllmDraftCollapsed": "d",
        "VllmDraftUnderBreakEven": "c",
        "VllmReplicaAcceptsLess": "d",
        "VllmReplicaHasOddPlan": "b",
    }
    samples = [
        {"labels": f'{{alertname="{a}",instance="{i}"}}', "value": 1} for a, i in firing.items()
    ]
    query = 'count by (alertname, instance) (ALERTS{alertstate="firing"})'
    expected = [{"expr": query, "eval_time": "80m", "exp_samples": samples}]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": expected}
    rules = ROOT / "deploy/alerts.yml"
    (tmp_path / "t.yml").write_text(yaml.dump({"rule_files": [str(rules)], "tests": [test]}))
    assert shell("promtool test rules t.yml", cwd=tmp_path, **promtool).returncode == 0
    assert all(label in rules.read_text() for label in usual)
