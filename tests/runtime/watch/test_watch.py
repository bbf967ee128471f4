"""The watch, through a real `vllm serve`, and through vLLM's stat loggers on every line."""

import json
import logging
import os
import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.simulated.cases import Case, as_a_new_process, engine_config
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.support.server import serve
from tests.tools.support import SMOL, TRUE_LAYERS, relabelled
from vllm_accel.plan.tuned_results import Measured, Winner
from vllm_accel.tools.workload import BUILT_IN

METRIC = "vllm:accel_draft_verdict"


def verdict_in(metrics):
    families = text_string_to_metric_families(metrics)
    samples = [each for family in families if family.name == METRIC for each in family.samples]
    return [each.labels["verdict"] for each in samples if each.value]


def samples_of(metrics, name):
    families = text_string_to_metric_families(metrics)
    return [each for family in families for each in family.samples if each.name == name]


def served(draft, tokens):
    """/metrics before and after some chats, and the watch's lines in the log."""
    speculative = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": tokens}
    flags = "--max-model-len", 256, "--speculative-config", json.dumps(speculative)
    untuned = {"VLLM_ACCEL_TUNING_DIR": os.devnull}  # whatever was measured on this machine
    inspect_models_in_process()
    with serve(SMOL, *flags, env=untuned, forked=True) as server:
        before = server.get("/metrics")
        chat(server)
        warnings = [line for line in server.log().splitlines() if "[watch.py" in line]
        return before, server.get("/metrics"), warnings


def chat(server, length=32):
    def ask(prompt):
        sizes = {"max_tokens": length, "extra_body": {"min_tokens": length}}
        server.client.chat.completions.create(
            model=SMOL, messages=prompt.messages, temperature=0, **sizes
        )

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, BUILT_IN[:16]))


@pytest.mark.slow
def test_it_warns_once_about_reversed_layers(tmp_path):
    draft = relabelled(tmp_path / "my draft", TRUE_LAYERS[::-1])
    before, after, [warning] = isolated(served, draft, 1)
    assert (verdict_in(before), verdict_in(after)) == (["unknown"], ["collapsed"])
    assert "WARNING" in warning
    assert "(1) The draft's layer ids, 28, 18, 5 from its config, are not in ascending" in warning
    assert shlex.join(["vllm-accel", "calibrate", SMOL, "--draft", str(draft)]) in warning


@pytest.mark.slow
def test_wrong_layers_that_lose_time_are_not_healthy_on_an_untuned_server(tmp_path):
    """tests/package/test_rollout.py has the right layers."""
    _, metrics, warnings = isolated(served, relabelled(tmp_path / "draft", [1, 2, 3]), 2)
    [length] = samples_of(metrics, "vllm:accel_acceptance_length")
    [break_even] = samples_of(metrics, "vllm:accel_break_even")
    assert 1.05 < length.value < break_even.value
    assert verdict_in(metrics) == ["under_break_even"]
    [warning] = warnings
    assert (break_even.labels["basis"], "estimate" in warning) == ("estimated", True)


def watched(case, accepted, break_even=None):
    """The verdict and the warnings after 600 steps, each of which accepts that many tokens."""
    from prometheus_client import generate_latest
    from vllm.v1.metrics.loggers import StatLoggerManager
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.spec_decode.metrics import SpecDecodingStats

    from vllm_accel.compat.configs import Setup
    from vllm_accel.plan import tuned
    from vllm_accel.platforms.catalog import current_card

    step = SpecDecodingStats.new(3)
    step.num_drafts, step.num_draft_tokens, step.num_accepted_tokens = 8, 24, 8 * accepted
    step.num_accepted_tokens_per_pos = [8 * (place < accepted) for place in range(3)]
    with tempfile.TemporaryDirectory() as folder:
        with as_a_new_process({"VLLM_ACCEL_TUNING_DIR": folder}):
            config = engine_config(case, Path(folder))
            if break_even:
                key = tuned.key(Setup.from_config(config), current_card())
                winner = Winner(3, None, None, ((1, break_even),))
                Path(folder, key.file_name).write_text(Measured(key, (winner,)).to_json())
                config = engine_config(case, Path(folder))
            manager = StatLoggerManager(config, [0, 1])
        warnings, watch_logger = [], logging.getLogger("vllm.vllm_accel.runtime.watch.watch")
        watch_logger.filters = [lambda record: warnings.append(record.getMessage())]
        for _ in range(600):
            manager.record(SchedulerStats(spec_decoding_stats=step), None, engine_idx=1)
    return verdict_in(generate_latest().decode()), warnings


def watch_each():
    inspect_models_in_process()
    ngrams = Case(draft=None, speculative={"method": "ngram", "prompt_lookup_max": 3})
    return {
        "guessed": watched(Case(), accepted=0),
        "pays": watched(Case(), accepted=1, break_even=1.9),
        "does not pay": watched(Case(), accepted=1, break_even=2.1),
        "n-grams": watched(ngrams, accepted=0),
    }


@pytest.mark.slow
@pytest.mark.every_line
def test_it_judges_each_engine_from_vllms_own_statistics():
    found = isolated(watch_each)
    assert found["n-grams"] == (["unknown", "healthy"], [])  # It is usual that none is accepted.
    assert found["pays"] == (["unknown", "healthy"], [])

    verdicts, [warning] = found["guessed"]
    assert verdicts == ["unknown", "collapsed"]
    assert "Likely causes: (1) The draft's layer ids, 2, 16, 29, are a guess" in warning

    verdicts, [warning] = found["does not pay"]
    assert verdicts == ["unknown", "under_break_even"]
    assert "2.00, under the break-even of 2.10" in warning
    assert "vllm-accel tune" in warning


def test_no_stat_logger_plugin_overrides_disable_log_stats():
    plugins = entry_points(group="vllm.stat_logger_plugins")
    assert not [each for each in plugins if each.module.startswith("vllm_accel")]
