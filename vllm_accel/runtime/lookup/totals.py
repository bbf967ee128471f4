"""Carries lookup's counts from the worker to the scheduler, and on to the API server.

vLLM's records have slots, so each is swapped for a subclass with room for the counts.
"""

from dataclasses import dataclass, fields
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

Totals = list[list[int]]


class CountedOutput(ModelRunnerOutput):
    accel_totals: Totals


@dataclass
class CountedStats(SpecDecodingStats):
    accel_totals: Totals | None = None


def into_output(result: Any, totals: Totals) -> Any:
    """`result` is the runner's output, or what holds that while its tokens are on their way."""
    for name in ("model_runner_output", "_model_runner_output"):
        if hasattr(result, name):
            setattr(result, name, into_output(getattr(result, name), totals))
    if type(result) is not ModelRunnerOutput:
        return result
    counted: Any = CountedOutput(**_fields(result))
    counted.__dict__.update(getattr(result, "__dict__", {}), accel_totals=totals)
    return counted


def into_stats(output: Any, stats: Any) -> None:
    if stats and stats.spec_decoding_stats and (totals := of(output)):
        own = _fields(stats.spec_decoding_stats)
        stats.spec_decoding_stats = CountedStats(**own, accel_totals=totals)


def of(record: object) -> Totals | None:
    return getattr(record, "accel_totals", None)


def _fields(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
