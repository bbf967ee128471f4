"""One trial: starts an engine with one setting, records its answers and times its steps.

Throughput is acceptance length x concurrency / step time. Measured apart, each is steady: the
first over every prompt, and the second from the steps of a full batch.
"""

import statistics
import time
from collections.abc import Sequence
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING

from vllm_accel.tools import engines, workload
from vllm_accel.tools.tune.agreement import NEAR_TIE_NATS, RIVALS
from vllm_accel.tools.tune.records import Candidates, Outcome, Setting, Task

if TYPE_CHECKING:
    from vllm.v1.engine.llm_engine import LLMEngine

HOPELESS = 20
"""So many times the step of the first trial. No draft wins that back."""
FEWEST_ROUNDS, MOST_ROUNDS = 5, 20
PRECISION = 0.02
"""The standard error of a step's time, as a share of it, at which no more rounds are needed."""
FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 32, 0.7
LONG_PROMPTS, LONG_ANSWER_LEN = 3, 16


def trial(
    task: Task, candidates: Candidates, setting: Setting, usual_step: float | None
) -> Outcome:
    """`usual_step` is the first trial's `lone_step_seconds`."""
    arguments = engines.arguments(task.target, task.flags)
    arguments.speculative_config = candidates.speculative_config(setting)
    engine = engines.start(arguments)
    room = engine.model_config.max_model_len
    prompts = workload.tokenize(task.prompts, engine.get_tokenizer(), room - candidates.answer_len)

    # The quickest, because a first step may compile a kernel.
    lone_step = min(_steps(engine, [prompts[0][:4]], room, most=2))
    # The draft is a small part of a step, and the step yields at most one token more than it.
    limit = 2 * (setting.draft_length + 1) if setting.draft_backend else HOPELESS
    if usual_step and lone_step > limit * usual_step:
        return Outcome(f"a step takes {lone_step / usual_step:,.0f} times as long", hopeless=True)

    contexts = _contexts(
        prompts, max(*candidates.concurrencies, LONG_PROMPTS), candidates.input_len
    )
    logprobs = None if setting.draft_length else RIVALS
    answers = engines.complete(engine, prompts, candidates.answer_len, logprobs=logprobs)
    # Kernels split a long context, and a small batch, in ways that these would never show.
    long_len = min(LONG_ANSWER_LEN, candidates.answer_len)
    long_answers = engines.complete(engine, contexts[:LONG_PROMPTS], long_len, logprobs=logprobs)
    steps = sum(each.steps for each in answers)
    step_seconds = _step_seconds(engine, contexts, candidates.concurrencies, room)
    if not step_seconds:
        return Outcome("the KV cache cannot hold so many requests: lower --concurrency")
    return Outcome(
        lone_step_seconds=lone_step,
        step_seconds=step_seconds,
        acceptance_length=sum(len(each.tokens) - 1 for each in answers) / steps if steps else 1.0,
        answers=[each.tokens for each in answers + long_answers],
        near_ties=[list(map(_near_ties, each.logprobs)) for each in answers + long_answers],
    )


def _near_ties(logprobs: dict[int, float]) -> list[int]:
    floor = max(logprobs.values()) - NEAR_TIE_NATS
    return [token for token, logprob in logprobs.items() if logprob >= floor]


def _contexts(prompts: Sequence[list[int]], count: int, length: int) -> list[list[int]]:
    """Real text, each from a different start, so that no two share a cached prefix."""
    text = list(chain.from_iterable(prompts))
    starts = [len(text) * place // count for place in range(count)]
    return [
        [text[place // len(text) % len(text)], *islice(cycle(text), start, start + length - 1)]
        for place, start in enumerate(starts)
    ]


def _step_seconds(
    engine: "LLMEngine", contexts: list[list[int]], concurrencies: Sequence[int], room: int
) -> dict[int, float]:
    """In rounds, and more of them on a machine whose speed wanders."""
    medians: dict[int, list[float]] = {each: [] for each in concurrencies}
    for _ in range(MOST_ROUNDS):
        for concurrency in [each for each in medians if not _settled(medians[each])]:
            taken = _steps(engine, contexts[:concurrency], room, MOST_STEPS)
            if len(taken) >= FEWEST_STEPS:
                medians[concurrency].append(statistics.median(taken))
            elif not medians[concurrency]:
                del medians[concurrency]
    return {concurrency: statistics.fmean(each) for concurrency, each in medians.items()}


def _settled(rounds: list[float]) -> bool:
    if len(rounds) < FEWEST_ROUNDS:
        return False
    return statistics.stdev(rounds) / len(rounds) ** 0.5 <= PRECISION * statistics.fmean(rounds)


def _steps(engine: "LLMEngine", prompts: Sequence[list[int]], room: int, most: int) -> list[float]:
    """The times in which every request advanced once, while they were all decoding."""
    taken: list[float] = []
    # The first requests decode for as long as the others take to prefill.
    longest = min(room - len(prompts[0]), 4096)
    with engines.running(engine, prompts, longest, ignore_eos=True) as names:
        waiting, since = set(names), None
        while len(taken) < most and (len(taken) <= FEWEST_STEPS or sum(taken) < ENOUGH_SECONDS):
            outputs = engine.step()
            if any(output.finished for output in outputs):
                break
            waiting -= {output.request_id for output in outputs}
            if not waiting:
                now = time.perf_counter()
                taken += [] if since is None else [now - since]
                waiting, since = set(names), now
    return taken
