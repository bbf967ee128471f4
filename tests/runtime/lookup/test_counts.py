"""Lookup's counts on their way from the worker to the scheduler."""

from unittest.mock import Mock

import pytest

from tests.support.line import LINE


def totals(number):
    return [[number] * 4, [2 * number] * 4]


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
