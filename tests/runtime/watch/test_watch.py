"""The watch's way from a scheduler to /metrics, with each line's own records and encoding."""

import logging
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.runtime.few_tokens import LOOKUP
from tests.runtime.watch.exported import break_even_in, total, verdict_in
from tests.simulated.cases import Case, as_a_new_process, engine_config
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from vllm_accel.plan.tuned_results import Measured, Winner

STEPS, REQUESTS = 320, 8


@dataclass(frozen=True)
class Traffic:
    """Steps of eight requests, each of which accepts that many of its three draft tokens."""

    accepted: int
    break_even: float | None = None
    case: Case = field(default_factory=Case)
    watched_steps: int = STEPS


def config_for(traffic, folder):
    from vllm_accel.compat.configs import Setup
    from vllm_accel.plan import tuned
    from vllm_accel.platforms.catalog import current_card

    config = engine_config(traffic.case, folder)
    if traffic.break_even:
        key = tuned.key(Setup.from_config(config), current_card())
        winner = Winner(3, None, None, ((REQUESTS, traffic.break_even),))
        (folder / key.file_name).write_text(Measured(key, (winner,)).to_json())
        config = engine_config(traffic.case, folder)
    return config


def watched(traffic):
    """Return /metrics and the log. The second of two engines has the traffic."""
    from prometheus_client import generate_latest
    from vllm.compilation.cuda_graph import CUDAGraphStat
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.metrics.loggers import StatLoggerManager
    from vllm.v1.metrics.stats import SchedulerStats
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
    from vllm.v1.spec_decode.metrics import SpecDecodingStats

    from vllm_accel.compat.configs import Setup
    from vllm_accel.plan.apply import plan_of
    from vllm_accel.runtime.watch.watch import Watch, logger

    with (
        tempfile.TemporaryDirectory() as folder,
        as_a_new_process({"VLLM_ACCEL_TUNING_DIR": folder, **traffic.case.env}),
    ):
        config = config_for(traffic, Path(folder))
        manager = StatLoggerManager(config, [0, 1])
    drafts, accepted = SpecDecodingStats.new(3), traffic.accepted
    drafts.num_drafts, drafts.num_draft_tokens = REQUESTS, 3 * REQUESTS
    drafts.num_accepted_tokens_per_pos = [REQUESTS * (place < accepted) for place in range(3)]
    scheduled, names = SchedulerOutput.make_empty(), list(map(str, range(REQUESTS)))
    scheduled.num_scheduled_tokens = dict.fromkeys(names, 4)
    scheduled.scheduled_spec_decode_tokens = {name: [0] * 3 for name in names}
    scheduled.finished_req_ids = {"another"}

    def update(_, output):
        graph = CUDAGraphStat(32, 32, 0, "NONE" if output.step % 4 else "FULL")
        stats = SchedulerStats(spec_decoding_stats=drafts, cudagraph_stats=graph)
        return {0: EngineCoreOutputs(), 1: EngineCoreOutputs(scheduler_stats=stats)}

    scheduler, log = SimpleNamespace(update_from_output=update), []
    Watch(scheduler, Setup.from_config(config), plan_of(config)).attach()
    logger.setLevel(logging.INFO)
    logger.filters = [lambda record: log.append(f"{record.levelname}: {record.getMessage()}")]
    encoder, decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)
    for step in range(STEPS):
        # The first step also reads a prompt, and the worker's totals begin with its warm-up.
        scheduled.total_num_scheduled_tokens = 4 * REQUESTS + 9 * (step == 0)
        output = SimpleNamespace(step=step, accel_totals=[[50 + step] * 4, [50 + 2 * step] * 4])
        call = scheduler.update_from_output if step < traffic.watched_steps else update
        outputs = decoder.decode(encoder.encode(call(scheduled, output)[1]))
        manager.record(outputs.scheduler_stats, None, engine_idx=1)
    return generate_latest().decode(), log


def watch_each():
    inspect_models_in_process()
    ngrams = Case(draft=None, speculative={"method": "ngram", "prompt_lookup_max": 3})
    return {
        "guessed": watched(Traffic(accepted=0)),
        "pays": watched(Traffic(1, break_even=1.9)),
        "does not pay": watched(Traffic(1, break_even=2.1)),
        "fails": watched(Traffic(1, break_even=1.9, watched_steps=STEPS - 1)),
        "n-grams": watched(Traffic(0, case=ngrams)),
        "lookup": watched(Traffic(1, case=Case(env=LOOKUP))),
    }


@pytest.fixture(scope="module")
def outcomes():
    return isolated(watch_each)


@pytest.mark.slow
@pytest.mark.every_line
@pytest.mark.parametrize(
    ("name", "verdict", "said"),
    [
        ("pays", "healthy", None),
        ("fails", "unknown", None),
        ("n-grams", "unmeasured", "INFO: "),  # It is usual that none is accepted.
        (
            "guessed",
            "collapsed",
            "Likely causes: (1) The draft's layer ids, 2, 16, 29, are a guess",
        ),
        (
            "does not pay",
            "under_break_even",
            "2.00, under the break-even of 2.10 that was measured",
        ),
    ],
)
def test_each_engine_gets_its_own_verdict(outcomes, name, verdict, said):
    metrics, log = outcomes[name]
    assert verdict_in(metrics) == ["unknown", verdict]
    assert [said in line for line in log] == [True] * bool(said)


@pytest.mark.slow
@pytest.mark.every_line
def test_the_figures_arrive(outcomes):
    metrics, _ = outcomes["pays"]
    assert break_even_in(metrics) == {"measured": 1.9}
    assert total(metrics, "accel_speed_up") == pytest.approx(2 / 1.9)
    steps = [total(metrics, "accel_decode_steps_total", graph=g) for g in ("inside", "outside")]
    assert steps == [STEPS / 4 - 1, 3 * STEPS / 4]
    metrics, _ = outcomes["lookup"]
    counts = [total(metrics, "accel_proposals_total", source=s) for s in ("drafted", "copied")]
    assert counts == [STEPS - 1, 2 * (STEPS - 1)]


def test_no_stat_logger_plugin_overrides_disable_log_stats():
    plugins = entry_points(group="vllm.stat_logger_plugins")
    assert not [each for each in plugins if each.module.startswith("vllm_accel")]
