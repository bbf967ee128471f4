"""What the manual promises of /metrics, under `vllm serve` and in a real Prometheus."""

import json
import os
import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import yaml

from tests.runtime.few_tokens import LENGTH, LOOKUP, PROMPTS
from tests.runtime.length.serving import AUTO
from tests.runtime.watch.exported import break_even_in, samples_of, total, verdict_in
from tests.support import prometheus
from tests.support.engines import inspect_models_in_process
from tests.support.generated import ROOT
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.server import serve
from tests.tools.support import SMOL, TRUE_LAYERS, relabelled
from vllm_accel.tools.workload import BUILT_IN

pytestmark = pytest.mark.slow

UNTUNED = {"VLLM_ACCEL_TUNING_DIR": os.devnull}  # whatever was measured on this machine
RULES = ROOT / "deploy/alerts.yml"
MANUAL = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("operations", "reference"))


def queries():
    """The dashboard's queries, and the rules' with each comparison made to keep its series."""
    dashboard = json.loads((ROOT / "deploy/dashboard.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$__rate_interval", "5m").replace("$model", "few")
    metric, label = re.findall(r"[\w:]+", dashboard["templating"]["list"][1]["query"])[1:]
    yield f'{metric}{{{label}="few"}}'
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]:
        yield re.sub(r"(==|<=|<|>) ", r"\1 bool ", rule["expr"])


def tiny_server(models, *flags, env=None):
    inspect_models_in_process()
    flags += "--speculative-config", json.dumps(models.eagle3()), "--max-model-len", 128
    flags += "--dtype", "float32", "--served-model-name", "few"
    flags += "--kv-cache-memory-bytes", 32 << 20
    return serve(models.path, *flags, env=env, forked=True)


def ask(server, at_once=1, temperature=0):
    """Each call opens a connection, which either API server may take."""
    sizes = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
    prompts = [PROMPTS[0]] * at_once
    server.client.completions.create(model="few", prompt=prompts, temperature=temperature, **sizes)


def after_a_first_verdict(server):
    """Send one request at a time."""
    for _ in range(25):
        ask(server)
        if verdict_in(metrics := server.get("/metrics")) != ["unknown"]:
            break
    return metrics


def watch_lines(server):
    return [line for line in server.log().splitlines() if "[watch.py" in line]


@dataclass
class Day:
    """/metrics after each kind of traffic, and what the log and Prometheus had at the end."""

    idle: str
    light: str
    heavy: str
    unpredictable: str
    log: list
    empty_queries: list


def through_a_day(models, api_servers, path, folder):
    flags = "--api-server-count", api_servers
    env = {"PROMETHEUS_MULTIPROC_DIR": str(folder)} if api_servers > 1 else {}
    with (
        tiny_server(models, *flags, env=env) as server,
        prometheus.scraping(server, RULES, path) as answer,
    ):

        def each_has_had_steps():
            """An API server's counters are in a file. On the host, a step's graph is unknown."""
            files = [file for file in folder.glob("counter_*") if b"unknown" in file.read_bytes()]
            return api_servers == 1 or len(files) == api_servers

        idle, light = server.get("/metrics"), after_a_first_verdict(server)
        with ThreadPoolExecutor(8) as pool:
            for _ in range(20):
                list(pool.map(ask, [server] * 8, [2] * 8))
                if each_has_had_steps():
                    break
            assert each_has_had_steps()
            heavy = server.get("/metrics")
            list(pool.map(ask, [server] * 8, [4] * 8, [2] * 8))
        deadline = time.monotonic() + 30
        while (empty := [q for q in queries() if not answer(q)]) and time.monotonic() < deadline:
            ask(server)
            time.sleep(1)
        return Day(idle, light, heavy, server.get("/metrics"), watch_lines(server), empty)


@pytest.fixture(scope="module", params=[1, 2], ids=["one API server", "two API servers"])
def day(request, models, tmp_path_factory):
    path, folder = prometheus.path_with_prometheus(), tmp_path_factory.mktemp("counters")
    return isolated(through_a_day, models, request.param, path, folder, env=UNTUNED | LOOKUP)


def test_an_idle_server_has_its_plan_and_no_verdict(day):
    [plan] = samples_of(day.idle, "vllm:accel_plan_info")
    [row] = re.findall(r"(?m)^\| `vllm:accel_plan_info` \|(.*)", MANUAL)
    assert set(re.findall(r"`(\w+)`", row)) <= plan.labels.keys()
    assert (plan.labels["method"], plan.labels["lookup"]) == ("eagle3", "on")
    assert (verdict_in(day.idle), break_even_in(day.idle)) == (["unknown"], {})


def test_a_light_load_is_judged_by_the_estimate_after_256_drafts(day):
    gained = total(day.light, "accel_acceptance_length")
    accepted, drafts = (
        total(day.light, f"spec_decode_num_{name}_total") for name in ("accepted_tokens", "drafts")
    )
    [(basis, break_even)] = break_even_in(day.light).items()
    assert (verdict_in(day.light), basis) == (["healthy"], "estimated")
    assert drafts < 256 + 100
    assert gained == pytest.approx(1 + accepted / drafts, rel=0.05)
    assert total(day.light, "accel_speed_up") == pytest.approx(gained / break_even)
    assert total(day.light, "accel_decode_steps_total", draft_length=str(LENGTH)) == drafts


def test_a_heavy_load_is_not_healthy_on_the_estimate(day):
    [(basis, bound)] = break_even_in(day.heavy).items()
    pays = total(day.heavy, "accel_acceptance_length") >= bound
    assert (basis, verdict_in(day.heavy)) == ("upper_bound", ["healthy" if pays else "unmeasured"])


def test_traffic_that_the_draft_cannot_predict_is_logged_once(day):
    assert verdict_in(day.unpredictable) in (["under_break_even"], ["collapsed"])
    assert total(day.unpredictable, "accel_speed_up") < 1
    kinds = [re.search("may not pay|does not pay|has collapsed", line)[0] for line in day.log]
    assert len(kinds) == len(set(kinds)) > 0


@pytest.mark.parametrize(
    ("ours", "vllms", "labels"),
    [
        ("proposals", "drafts", {}),
        ("proposed_tokens", "draft_tokens", {}),
        ("accepted_tokens", "accepted_tokens", {}),
        ("accepted_first_tokens", "accepted_tokens_per_pos", {"position": "0"}),
    ],
)
def test_lookups_counts_add_up_to_vllms(day, ours, vllms, labels):
    by_source = [each.value for each in samples_of(day.unpredictable, f"vllm:accel_{ours}_total")]
    assert min(by_source) > 10
    assert sum(by_source) == total(day.unpredictable, f"spec_decode_num_{vllms}_total", **labels)


def test_each_metric_in_the_manual_is_exported(day):
    named = set(re.findall(r"vllm:[a-z]+_\w+", MANUAL))
    assert {name for name in named if not re.search(rf"(?m)^{name}(_sum)?\{{", day.heavy)} == set()


def test_no_query_of_the_dashboard_or_the_alerts_comes_back_empty(day):
    assert day.empty_queries == []


def served_with_auto(models):
    with tiny_server(models) as server:
        return after_a_first_verdict(server), server.log()


@pytest.mark.skipif(LINE < "0.35", reason="The draft length stays fixed.")
def test_the_lengths_in_use_are_those_that_vllm_verified(models):
    metrics, log = isolated(served_with_auto, models, env=UNTUNED | AUTO | LOOKUP)
    steps = [
        total(metrics, "accel_decode_steps_total", draft_length=str(length))
        for length in range(LENGTH + 1)
    ]
    tokens = sum(length * count for length, count in enumerate(steps))
    assert tokens == total(metrics, "spec_decode_num_draft_tokens_total")
    assert tokens == total(metrics, "accel_proposed_tokens_total")
    assert sum(map(bool, steps)) > 1
    assert verdict_in(metrics) != ["unknown"]
    assert "A part of vllm-accel has failed" not in log


def served_without_statistics(models):
    with tiny_server(models, "--disable-log-stats") as server:
        for _ in range(4):
            ask(server, at_once=4, temperature=2)
        return server.get("/metrics"), watch_lines(server)


@pytest.mark.survey
def test_disable_log_stats_turns_the_watch_off(models):
    metrics, lines = isolated(served_without_statistics, models)
    assert ("vllm:accel" in metrics, lines) == (False, [])


def chat(server, at_once, length=32):
    def send(prompt):
        sizes = {"max_tokens": length, "extra_body": {"min_tokens": length}}
        server.client.chat.completions.create(
            model=SMOL, messages=prompt.messages, temperature=0, **sizes
        )

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(send, BUILT_IN[:16]))


def after_chats(draft, tokens):
    speculative = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": tokens}
    flags = "--max-model-len", 256, "--speculative-config", json.dumps(speculative)
    inspect_models_in_process()
    with serve(SMOL, *flags, env=UNTUNED, forked=True) as server:
        chat(server, at_once=16)
        return server.get("/metrics"), watch_lines(server)


def test_it_warns_once_about_reversed_layers(tmp_path):
    draft = relabelled(tmp_path / "my draft", TRUE_LAYERS[::-1])
    metrics, [warning] = isolated(after_chats, draft, 1)
    assert verdict_in(metrics) == ["collapsed"]
    assert "WARNING" in warning
    assert "(1) The draft's layer ids, 28, 18, 5 from its config, are not in ascending" in warning
    assert shlex.join(["vllm-accel", "calibrate", SMOL, "--draft", str(draft)]) in warning


@pytest.mark.survey
def test_wrong_layers_that_lose_time_are_blamed_even_under_load(tmp_path):
    """tests/package/test_rollout.py has the right layers."""
    metrics, lines = isolated(after_chats, relabelled(tmp_path / "draft", [1, 2, 3]), 2)
    assert 1.05 < total(metrics, "accel_acceptance_length") < break_even_in(metrics)["estimated"]
    assert verdict_in(metrics) == ["under_break_even"]
    assert "the load is not the cause. Likely causes: (1) The draft's layer ids" in lines[-1]
