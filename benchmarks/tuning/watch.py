"""Measures the watch's share of a step, with one request: where steps are shortest.

python -m benchmarks.tuning.watch
"""

import time
from typing import Any

from benchmarks.tuning.models import DRAFT, TARGET
from vllm_accel.tools import engines, workload


def main() -> None:
    arguments = engines.arguments(TARGET, [])
    arguments.disable_log_stats = False
    speculative = engines.speculative(arguments, str(DRAFT))
    arguments.speculative_config = speculative | {"num_speculative_tokens": 3}
    engine = engines.start(arguments)
    prompts = workload.tokenize(workload.BUILT_IN, engine.get_tokenizer(), 256)
    engines.complete(engine, prompts[:1], 16)

    watch, calls = engine.logger_manager.stat_loggers[-1], []
    assert type(watch).__name__ == "Watch"
    record = watch.record

    def timed(*args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        record(*args, **kwargs)
        calls.append(time.perf_counter() - start)

    watch.record = timed
    start = time.perf_counter()
    for prompt in prompts[:8]:
        engines.complete(engine, [prompt], 96)
    whole, watching = time.perf_counter() - start, sum(calls)
    print(
        f"{len(calls)} steps of {whole / len(calls) * 1e3:.1f} ms, of which the watch takes "
        f"{watching / len(calls) * 1e6:.1f} microseconds: {watching / whole:.3%}"
    )


if __name__ == "__main__":
    main()
