"""Sets the choice of `vllm-accel tune` against an exhaustive run on the host.

python -m benchmarks.tuning.tune

The exhaustive run shares none of tune's estimates. It tries more draft lengths, and counts whole
answers against the clock, prefill included, with a new request sent whenever one ends. Both leave
out our Triton backend, which the host can only interpret.
"""

import json
import os
import shlex
import statistics
import tempfile
import time
from itertools import count, cycle
from pathlib import Path
from typing import Any

from benchmarks.tuning.models import DRAFT, TARGET, vllm_accel_json
from vllm_accel import settings
from vllm_accel.tuning import engines, workload
from vllm_accel.tuning.tune import processes

LENGTHS, CONCURRENCIES, ANSWER_LEN = range(1, 6), (1, 4, 16), 64
REQUESTS = {1: 6, 4: 12, 16: 20}


def tokens_per_second(speculative: dict[str, Any] | None) -> list[float]:
    arguments = engines.arguments(TARGET, ["--no-enable-prefix-caching"])
    arguments.speculative_config = speculative
    engine = engines.start(arguments)
    prompts = workload.tokenize(workload.BUILT_IN, engine.get_tokenizer(), 256)
    for concurrency in CONCURRENCIES:  # The first step of each shape records a graph.
        engines.complete(engine, prompts[:concurrency], 6)
    return [_closed_loop(engine, prompts, concurrency) for concurrency in CONCURRENCIES]


def _closed_loop(engine: Any, prompts: list[list[int]], concurrency: int) -> float:
    from vllm import SamplingParams

    supply, names = cycle(prompts), map(str, count())
    lengths: dict[str, int] = {}
    running: set[str] = set()
    finished, start = 0, time.perf_counter()
    while finished < REQUESTS[concurrency]:
        while len(running) < concurrency:
            [prompt] = engine.renderer.render_cmpl([{"prompt_token_ids": next(supply)}])
            running.add(name := f"{concurrency}.{next(names)}")
            engine.add_request(name, prompt, SamplingParams(temperature=0, max_tokens=ANSWER_LEN))
        for output in engine.step():
            lengths[output.request_id] = len(output.outputs[0].token_ids)
            if output.finished:
                finished += 1
                running.remove(output.request_id)
    seconds = time.perf_counter() - start
    engine.abort_request(list(running))
    return sum(lengths.values()) / seconds


def main(folder: Path) -> None:
    # By the module's name, since the trial's process has another __main__.
    from benchmarks.tuning.tune import tokens_per_second as measure

    os.environ[settings.TUNING_DIR.name] = str(folder)
    os.environ[settings.ATTENTION_BACKEND.name] = "HOST_ATTN"
    start = time.perf_counter()
    tuned = vllm_accel_json("tune", DRAFT)
    print(f"tune took {time.perf_counter() - start:.0f} s:", *tuned["trials"], sep="\n", flush=True)
    last_word = shlex.split(tuned["command"])[-1]
    chosen = json.loads(last_word) if tuned["best"]["draft_length"] else None

    draft = {"method": "eagle3", "model": str(DRAFT)}
    field = [None, *(draft | {"num_speculative_tokens": length} for length in LENGTHS)]
    variables = {settings.TUNING_DIR.name: os.devnull, "PYTHONPATH": str(Path(__file__).parents[2])}
    scores = {}
    for config in field if chosen in field else [*field, chosen]:
        rates = processes.call(
            measure, config, variables=variables, log=folder / "log", timeout=900
        )
        scores[_name(config)] = statistics.geometric_mean(rates)
        print(f"{_name(config)}: {', '.join(f'{rate:.0f}' for rate in rates)} tokens/s", flush=True)
    best = max(scores, key=scores.__getitem__)
    share = scores[_name(chosen)] / scores[best]
    print(f"tune chose {_name(chosen)}: {share:.1%} of the best, {best}, by geometric mean")


def _name(config: dict[str, Any] | None) -> str:
    if config is None:
        return "no draft"
    return f"draft length {config.get(engines.SCHEDULE_KEY, config['num_speculative_tokens'])}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
