"""An engine under steady traffic: a new request is sent whenever one ends."""

import time
from itertools import count, cycle, islice
from typing import Any

from benchmarks.tuning.models import TARGET
from vllm_accel.tools import engines, workload

ANSWER_LEN = 64


class ClosedLoop:
    def __init__(self, speculative: dict[str, Any] | None) -> None:
        arguments = engines.arguments(TARGET, ["--no-enable-prefix-caching"])
        arguments.speculative_config = speculative
        self._engine = engines.start(arguments)
        self._prompts = workload.tokenize(workload.BUILT_IN, self._engine.get_tokenizer(), 256)
        self._names = map(str, count())
        for few in (1, 16):  # The first steps record graphs.
            engines.complete(self._engine, self._prompts[:few], 6)

    def tokens_per_second(self, concurrency: int, answers: int, skip: int) -> float:
        """Until so many answers have ended, on the prompts after the first `skip`."""
        from vllm import SamplingParams

        engine, supply = self._engine, islice(cycle(self._prompts), skip, None)
        greedy = SamplingParams(temperature=0, max_tokens=ANSWER_LEN)
        lengths: dict[str, int] = {}
        running: set[str] = set()
        finished, start = 0, time.perf_counter()
        while finished < answers:
            while len(running) < concurrency:
                [prompt] = engine.renderer.render_cmpl([{"prompt_token_ids": next(supply)}])
                running.add(name := next(self._names))
                engine.add_request(name, prompt, greedy)
            for output in engine.step():
                lengths[output.request_id] = len(output.outputs[0].token_ids)
                if output.finished:
                    finished += 1
                    running.remove(output.request_id)
        seconds = time.perf_counter() - start
        engine.abort_request(list(running))
        return sum(lengths.values()) / seconds
