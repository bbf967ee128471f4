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
from vllm_accel.tools.tune import acceptance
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
    engine, prompts, contexts = _start(task, candidates, setting)
    room = engine.model_config.max_model_len

    # The quickest, because a first step may compile a kernel.
    lone_step = min(steps(engine, [prompts[0][:4]], room, most=2))
    # The draft is a small part of a step, and the step yields at most one token more than it.
    limit = 2 * (setting.draft_length + 1) if setting.draft_backend else HOPELESS
    if usual_step and lone_step > limit * usual_step:
        return Outcome(f"a step takes {lone_step / usual_step:,.0f} times as long", hopeless=True)

    logprobs = None if setting.draft_length else RIVALS
    answers = engines.complete(engine, prompts, candidates.answer_len, logprobs=logprobs)
    # Kernels split a long context, and a small batch, in ways that these would never show.
    long_len = min(LONG_ANSWER_LEN, candidates.answer_len)
    long_answers = engines.complete(engine, contexts[:LONG_PROMPTS], long_len, logprobs=logprobs)
    accepted = acceptance.Acceptance()
    if setting.draft_length:
        accepted = acceptance.measure(engine, task.prompts, candidates.answer_len, answers)
    rounds = _rounds(engine, contexts, candidates.concurrencies, room, _temperatures(task))
    if not rounds:
        return Outcome("the KV cache cannot hold so many requests: lower --concurrency")
    return Outcome(
        lone_step_seconds=lone_step,
        step_seconds={n: statistics.fmean(each) for n, each in rounds.items()},
        step_errors={n: _error(each) for n, each in rounds.items()},
        acceptance_length=accepted.length,
        acceptance_error=accepted.error,
        longest_text=accepted.longest_text,
        answers=[each.tokens for each in answers + long_answers],
        near_ties=[list(map(_near_ties, each.logprobs)) for each in answers + long_answers],
    )


def baseline(task: Task, candidates: Candidates, setting: Setting) -> dict[int, float]:
    """The steps alone, of a setting that has had its trial."""
    engine, _, contexts = _start(task, candidates, setting)
    room = engine.model_config.max_model_len
    rounds = _rounds(engine, contexts, candidates.concurrencies, room, _temperatures(task))
    return {n: statistics.fmean(each) for n, each in rounds.items()}


def _start(
    task: Task, candidates: Candidates, setting: Setting
) -> tuple["LLMEngine", list[list[int]], list[list[int]]]:
    """With the first turns as tokens, and the contexts on which steps are timed."""
    arguments = engines.arguments(task.target, task.flags)
    arguments.speculative_config = candidates.speculative_config(setting)
    engine = engines.start(arguments)
    longest = engine.model_config.max_model_len - candidates.answer_len
    prompts = workload.tokenize(task.prompts, engine.get_tokenizer(), longest)
    count = max(*candidates.concurrencies, LONG_PROMPTS)
    return engine, prompts, _contexts(prompts, count, candidates.input_len)


def _temperatures(task: Task) -> list[float]:
    return [each.temperature for each in task.prompts]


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


def _rounds(
    engine: "LLMEngine",
    contexts: list[list[int]],
    concurrencies: Sequence[int],
    room: int,
    temperatures: Sequence[float],
) -> dict[int, list[float]]:
    """Each round's median step. There are more of them on a machine whose speed wanders."""
    medians: dict[int, list[float]] = {each: [] for each in concurrencies}
    for _ in range(MOST_ROUNDS):
        for concurrency in [each for each in medians if not _settled(medians[each])]:
            taken = steps(engine, contexts[:concurrency], room, MOST_STEPS, temperatures)
            if len(taken) >= FEWEST_STEPS:
                medians[concurrency].append(statistics.median(taken))
            elif not medians[concurrency]:
                del medians[concurrency]
    return medians


def _settled(rounds: list[float]) -> bool:
    return len(rounds) >= FEWEST_ROUNDS and _error(rounds) <= PRECISION


def _error(rounds: list[float]) -> float:
    spread = statistics.stdev(rounds) if len(rounds) > 1 else rounds[0]
    return spread / len(rounds) ** 0.5 / statistics.fmean(rounds)


def steps(
    engine: "LLMEngine",
    prompts: Sequence[list[int]],
    room: int,
    most: int,
    temperatures: Sequence[float] = (0,),
) -> list[float]:
    """The times in which every request advanced once, while they were all decoding."""
    taken: list[float] = []
    # The first requests decode for as long as the others take to prefill.
    longest = min(room - len(prompts[0]), 4096)
    with engines.running(engine, prompts, longest, temperatures, ignore_eos=True) as names:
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
