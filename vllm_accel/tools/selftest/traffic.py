"""Seeded traffic for the engine that `vllm serve` runs, in a cache that is too small for it."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vllm_accel.plan.apply import plan_of
from vllm_accel.plan.plan import Plan
from vllm_accel.tools import engines
from vllm_accel.tools.selftest import checkpoints

if TYPE_CHECKING:
    from vllm import EngineArgs

NEW_TOKENS, CANCELLED_AFTER = 16, 3
# Four requests start in one block each, and all grow into a second.
CACHE_BLOCKS = 6.5


@dataclass
class Served:
    plan: Plan | None
    prompts: list[list[int]] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)
    gains: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    """The tokens that each verifying step gave, by the text before it."""
    events: Counter[str] = field(default_factory=Counter)
    aux_states: list[list[list[float]]] | None = None


def serve(arguments: "EngineArgs", target: str) -> Served:
    """Serve chunked prompts, a repeated prefix, a burst and a request that is cancelled."""
    from vllm.platforms import current_platform

    block = arguments.block_size or (128 if current_platform.device_type == "npu" else 16)
    arguments.block_size, arguments.max_model_len = block, 4 * block
    arguments.max_num_batched_tokens = 2 * block + 4
    arguments.enable_prefix_caching = arguments.cudagraph_metrics = True
    config = engines.config(arguments)
    token_bytes = checkpoints.cached_values(target) * config.model_config.dtype.itemsize
    config.cache_config.kv_cache_memory_bytes = int(CACHE_BLOCKS * block * token_bytes)
    return asyncio.run(_Client(config).run(block))


class _Client:
    def __init__(self, config: Any) -> None:
        self._config, self._served = config, Served(plan_of(config))
        self._open: Counter[int] = Counter()

    async def run(self, block: int) -> Served:
        from vllm.v1.engine.async_llm import AsyncLLM

        self._engine = engine = AsyncLLM.from_vllm_config(self._config)
        receive = engine.engine_core.get_output_async

        async def observed() -> Any:
            self._observe(step := await receive())
            return step

        engine.engine_core.get_output_async = observed  # Later, vLLM merges a request's steps.
        # Eagle does not reuse the last block of a prefix, so a hit takes two.
        prefix, *short = checkpoints.prompts([2 * block, 4, 9, 9, *range(block - 8, block - 4)])
        cancelled, first, again, *burst = short
        last = self._config.parallel_config.data_parallel_size - 1
        try:
            await asyncio.gather(self._ask(prefix + first, last), self._cancel(cancelled, block))
            await asyncio.gather(self._ask(prefix + again, last), *map(self._ask, burst))
        finally:
            engine.shutdown()
        return self._served

    async def _ask(self, prompt: list[int], rank: int = 0) -> None:
        self._open[rank] += 1
        async for output in self._generate(prompt, NEW_TOKENS, rank):
            cached = output.num_cached_tokens or 0
        self._open[rank] -= 1
        budget = self._config.scheduler_config.max_num_batched_tokens
        self._served.events["prefix hits"] += cached > 0
        self._served.events["chunked prompts"] += len(prompt) - cached > budget

    async def _cancel(self, prompt: list[int], block: int) -> None:
        self._open[0] += 1
        async for output in (stream := self._generate(prompt, 3 * block, 0)):
            if len(output.outputs[0].token_ids) >= CANCELLED_AFTER:
                self._served.events["cancellations"] += not output.finished
                break
        await stream.aclose()  # as when a client disconnects
        self._open[0] -= 1

    def _generate(self, prompt: list[int], tokens: int, rank: int) -> Any:
        from vllm import SamplingParams

        name = str(len(self._served.prompts))
        self._served.prompts.append(prompt)
        self._served.answers.append([])
        greedy = SamplingParams(temperature=0, max_tokens=tokens, detokenize=False, ignore_eos=True)
        [request] = self._engine.renderer.render_cmpl([{"prompt_token_ids": prompt}])
        return self._engine.generate(request, greedy, name, data_parallel_rank=rank)

    def _observe(self, step: Any) -> None:
        served = self._served
        for output in step.outputs:
            index = int(output.request_id.partition("-")[0])
            events = [event.type.name for event in output.events or ()]
            served.events["preemptions"] += events.count("PREEMPTED")
            if not (events or output.finished):  # It may have been a prefill, or been cut short.
                text = *served.prompts[index], *served.answers[index]
                served.gains[text] = output.new_token_ids
            served.answers[index] += output.new_token_ids
        if graph := step.scheduler_stats and step.scheduler_stats.cudagraph_stats:
            mode = graph.runtime_mode.rpartition(".")[2].lower()
            served.events["eager steps" if mode == "none" else f"steps in {mode} graphs"] += 1
        if step.outputs and len(self._open) > 1:
            served.events["steps beside an idle rank"] += 0 in self._open.values()
