"""Measures the watch's share of a step, with one request: where steps are shortest.

python -m benchmarks.tuning.watch
"""

import time
from collections.abc import Callable
from typing import Any

from benchmarks.tuning.models import DRAFT, TARGET
from vllm_accel.tools import engines, workload


def timed(function: Callable[..., Any], times: list[float]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        times.append(time.perf_counter() - start)
        return result

    return call


def main() -> None:
    arguments = engines.arguments(TARGET, [])
    arguments.disable_log_stats = False
    speculative = engines.speculative(arguments, str(DRAFT))
    arguments.speculative_config = speculative | {"num_speculative_tokens": 3}
    from vllm.v1.core.sched.scheduler import Scheduler

    own_updates: list[float] = []
    calls: list[float] = []
    Scheduler.update_from_output = timed(Scheduler.update_from_output, own_updates)
    engine = engines.start(arguments)
    prompts = workload.tokenize(workload.BUILT_IN, engine.get_tokenizer(), 256)
    engines.complete(engine, prompts[:1], 16)

    scheduler = engine.engine_core.engine_core.scheduler
    metrics = engine.logger_manager.stat_loggers[-1]
    assert type(metrics).__name__ == "Metrics"
    metrics.record = timed(metrics.record, calls)
    scheduler.update_from_output = timed(scheduler.update_from_output, calls)
    own_updates.clear()
    start = time.perf_counter()
    for prompt in prompts[:8]:
        engines.complete(engine, [prompt], 96)
    whole, watching = time.perf_counter() - start, sum(calls) - sum(own_updates)
    steps = len(own_updates)
    print(
        f"{steps} steps of {whole / steps * 1e3:.1f} ms, of which the watch takes "
        f"{watching / steps * 1e6:.1f} microseconds: {watching / whole:.3%}"
    )


if __name__ == "__main__":
    main()
