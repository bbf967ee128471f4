"""Carries lookup's counts from the worker to the scheduler, where the watch takes them.

vLLM's record has slots, so it is copied into a subclass with room for the counts.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import wrapt
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from vllm_accel import guard

PART = "lookup-stats"
Counts = list[list[int]]
Call = Callable[..., Any]


class CountedOutput(ModelRunnerOutput):
    accel_totals: Counts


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
        counted: Any = CountedOutput(**{f.name: getattr(output, f.name) for f in fields(output)})
        vars(counted).update(getattr(output, "__dict__", {}), accel_totals=totals())
        return counted

    return guard.wrap(PART, add_totals, step)


class _Pending(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def get_output(self) -> Any:
        return self._self_get_output()
