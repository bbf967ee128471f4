"""Lookup's counts on their way from the worker to /metrics."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.runtime.few_tokens import LOOKUP, PROMPTS
from tests.runtime.watch.test_watch import samples_of
from tests.support.engines import inspect_models_in_process
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.server import serve


def totals(number):
    return [[number] * 4, [2 * number] * 4]


@pytest.mark.every_line
def test_each_count_is_sent_once_and_the_warm_up_never():
    from vllm.v1.spec_decode.metrics import SpecDecodingStats

    from vllm_accel.runtime.lookup.counts import with_counts

    def update(client, _):
        step = None if client is None else SpecDecodingStats.new(3)
        stats = SimpleNamespace(spec_decoding_stats=step)
        return {9: SimpleNamespace(scheduler_stats=None), client: Mock(scheduler_stats=stats)}

    counted, sent = with_counts(update), []
    for client, total in [(None, 50), (0, 53), (1, 54), (None, 56), (0, 60)]:
        stats = counted(client, SimpleNamespace(accel_totals=totals(total)))[client].scheduler_stats
        sent.append(getattr(stats.spec_decoding_stats, "accel_counts", None))
    assert sent == [None, totals(3), totals(1), None, totals(6)]


@pytest.mark.every_line
@pytest.mark.skipif(LINE < "0.36", reason="It has no KV checksums.")
def test_totals_pass_through_any_asynchronous_output():
    from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
    from vllm.v1.worker.gpu.async_utils import AsyncKVChecksumOutput

    from vllm_accel.runtime.lookup.counts import with_totals

    record = ModelRunnerOutput(["a"])
    pending = with_totals(lambda: AsyncKVChecksumOutput(record, Mock()), lambda: totals(1))()
    record.sampled_token_ids = [[7]]
    assert isinstance(pending, AsyncModelRunnerOutput)
    output = pending.get_output()
    assert (output.sampled_token_ids, output.accel_totals) == ([[7]], totals(1))


def metrics_of_a_server(models):
    inspect_models_in_process()
    flags = ["--speculative-config", json.dumps(models.eagle3()), "--max-model-len", 128]
    flags += ["--dtype", "float32", "--api-server-count", 2, "--served-model-name", "few"]
    with serve(models.path, *flags, env=LOOKUP) as server:
        for seed in range(12):  # Each opens a connection, which either API server may take.
            request = {"max_tokens": 30, "seed": seed, "extra_body": {"ignore_eos": True}}
            server.client.completions.create(model="few", prompt=PROMPTS[0], **request)
        return server.get("/metrics")


@pytest.mark.slow
def test_two_api_servers_count_what_vllm_counts(models):
    """They are spawned, so the engine loads its plugins as under a real `vllm serve`."""
    metrics = isolated(metrics_of_a_server, models)
    [drafts] = samples_of(metrics, "vllm:spec_decode_num_drafts_total")
    by_source = [sample.value for sample in samples_of(metrics, "vllm:accel_proposals_total")]
    assert min(by_source) > 10
    assert sum(by_source) == drafts.value
