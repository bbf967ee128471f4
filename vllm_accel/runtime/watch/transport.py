"""What an engine tells an API server with each step, inside vLLM's own statistics.

Each step's statistics go to only one of the API servers. So a count is sent as what is new, and a
reading is complete in itself.
"""

from dataclasses import dataclass, fields

from vllm.v1.metrics.stats import SchedulerStats

_FIELDS = [field.name for field in fields(SchedulerStats)]


@dataclass
class Reading:
    verdict: str
    acceptance_length: float
    speed_up: float
    break_even: dict[str, float]
    """By basis. One that no longer holds has NaN, since API servers cannot withdraw a series."""


@dataclass
class Step:
    draft_length: int | None = None
    """The longest draft that it verified. None if it is no decode step."""
    graph: str = "unknown"
    lookup_counts: list[list[int]] | None = None
    """What is new in `Lookup.totals`."""
    reading: Reading | None = None


@dataclass
class WatchedStats(SchedulerStats):
    """vLLM's record has slots, so it is copied into one with room for the step."""

    accel_step: Step | None = None

    @classmethod
    def from_stats(cls, stats: SchedulerStats, step: Step) -> "WatchedStats":
        return cls(**{name: getattr(stats, name) for name in _FIELDS}, accel_step=step)
