"""Carries lookup's counts from the worker to the scheduler, and on to an API server.

vLLM's records have slots, so each is copied into a subclass with room for the counts.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import wrapt
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_accel import guard

PART = "lookup-stats"
Counts = list[list[int]]
Call = Callable[..., Any]


class CountedOutput(ModelRunnerOutput):
    accel_totals: Counts


@dataclass
class CountedStats(SpecDecodingStats):
    accel_counts: Counts | None = None


def with_totals(step: Call, totals: Callable[[], Counts]) -> Call:
    """Wrap a function that returns a model runner's output, so that it carries the totals."""

    def add_totals(step: Call, *args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        if isinstance(output, AsyncModelRunnerOutput):
            # vLLM may still write to the record inside, so it is copied only once it is complete.
            pending: Any = _Pending(output)
            pending._self_get_output = with_totals(output.get_output, totals)
            return pending
        if type(output) is not ModelRunnerOutput:
            return output
        counted: Any = CountedOutput(**_fields(output))
        vars(counted).update(getattr(output, "__dict__", {}), accel_totals=totals())
        return counted

    return guard.wrap(PART, add_totals, step)


def with_counts(update_from_output: Call) -> Call:
    """Wrap the scheduler's method, so that its statistics carry what is new in the totals.

    Each step's statistics go to only one of the API servers, so those cannot take differences.
    """
    sent: Counts = []

    def add_counts(update: Call, scheduled: Any, output: Any, *args: Any) -> Any:
        nonlocal sent
        by_client = update(scheduled, output, *args)
        if totals := getattr(output, "accel_totals", None):
            sent = sent or totals  # The first totals are of the worker's warm-up.
            for stats in (outputs.scheduler_stats for outputs in by_client.values()):
                if stats and stats.spec_decoding_stats:
                    unsent, sent = np.subtract(totals, sent).clip(0).tolist(), totals
                    step = _fields(stats.spec_decoding_stats)
                    stats.spec_decoding_stats = CountedStats(**step, accel_counts=unsent)
        return by_client

    return guard.wrap(PART, add_counts, update_from_output)


class _Pending(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def get_output(self) -> Any:
        return self._self_get_output()


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}
