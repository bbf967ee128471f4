"""One trial: starts an engine, and records its answers and step times at each of its lengths.

Throughput is acceptance length x concurrency / step time. Measured apart, each is steady: the
first over every prompt, and the second from the steps of a full batch.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice, product
from statistics import fmean, median

from vllm_accel.tools import engines, workload
from vllm_accel.tools.engines import Answer, Engine
from vllm_accel.tools.prompts import Prompt
from vllm_accel.tools.tune.records import Measurement, SearchSpace, Setting, Task

# No draft wins back a step that is so many times as long as the first trial's.
HOPELESS = 20
# Rounds end once the standard error of a step's time is within this share of it.
FEWEST_ROUNDS, MOST_ROUNDS, PRECISION = 5, 20, 0.02
FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 32, 0.7
LONG_PROMPTS, LONG_ANSWER_LEN = 3, 16
LOGPROBS = 20
UNQUANTISED = ("auto", "float16", "bfloat16")
Rounds = dict[int, list[float]]


def trial(task: Task, space: SearchSpace, setting: Setting, usual_step: float) -> list[Measurement]:
    """Measure a setting's parts. `usual_step` is the first trial's `lone_step_seconds`, or 0."""
    arguments = engines.arguments(task.target, task.flags)
    arguments.speculative_config = space.speculative_config(setting)
    arguments.max_logprobs = LOGPROBS
    engine = engines.start(arguments)
    room = engine.model_config.max_model_len - space.answer_len
    prompts = workload.tokenize(task.prompts, engine.get_tokenizer(), room)
    count = max(*space.concurrencies, LONG_PROMPTS) * engines.ranks(engine)
    contexts = list(_contexts(list(chain.from_iterable(prompts)), count, space.input_len))
    # The quickest, because a first step may compile a kernel.
    lone_step = min(steps(engine, [prompts[0][:4]], most=2))
    # The draft is a small part of a step, and the step yields at most one token more than it.
    limit = 2 * (setting.draft_length + 1) if setting.draft_backend else HOPELESS
    if usual_step and lone_step > limit * usual_step:
        return [Measurement(f"a step takes {lone_step / usual_step:,.0f} times as long", True)]

    parts, logprobs = setting.parts, None if setting.draft_length else LOGPROBS
    held = [part.timed_length for part in parts] if setting.auto else [None]
    if not all(timings := _rounds(engine, contexts, space.concurrencies, task.prompts, held)):
        return [Measurement("the KV cache cannot hold so many requests: lower --concurrency")]
    model, cache = engine.model_config, engine.vllm_config.cache_config.cache_dtype

    def measure(part: Setting, rounds: Rounds) -> Measurement:
        if setting.auto:  # Its own answers are those of an engine that chooses.
            engines.hold(engine, part.timed_length or None)
        answers = engines.complete(engine, prompts, space.answer_len, logprobs=logprobs)
        length, error = 1.0, 0.0
        if part.timed_length:
            length, error = acceptance(engine, task.prompts, space.answer_len, answers)
        # Kernels split a long context, and a small batch, in ways that the prompts would not show.
        long_len = min(LONG_ANSWER_LEN, space.answer_len)
        answers += engines.complete(engine, contexts[:LONG_PROMPTS], long_len, logprobs=logprobs)
        return Measurement(
            lone_step_seconds=lone_step,
            step_seconds={load: fmean(medians) for load, medians in rounds.items()},
            step_errors={load: _error(medians) for load, medians in rounds.items()},
            acceptance_length=length,
            acceptance_error=error / length,
            answers=[answer.tokens for answer in answers],
            logprobs=[answer.logprobs for answer in answers],
            coarse=bool(model.is_moe or model.quantization or cache not in UNQUANTISED),
        )

    return list(map(measure, parts, timings))


def _contexts(text: list[int], count: int, length: int) -> Iterator[list[int]]:
    """Cut real text, each from a different start, so that no two share a cached prefix."""
    for place in range(count):
        start, first = len(text) * place // count, text[place // len(text) % len(text)]
        yield [first, *islice(cycle(text), start, start + length - 1)]


def acceptance(
    engine: Engine, prompts: Sequence[Prompt], answer_len: int, greedy: list[Answer]
) -> tuple[float, float]:
    """Answer every turn at its temperature. `greedy` has the first turns' answers at temperature 0.

    Returns the tokens a step, and their standard error over conversations.
    """
    tokenizer, room = engine.get_tokenizer(), engine.model_config.max_model_len - answer_len
    chats = {place: prompt.messages for place, prompt in enumerate(prompts)}
    tokens, taken, turn = [0] * len(prompts), [0] * len(prompts), 0
    while chats:
        texts = [workload.tokens_of(chat, tokenizer)[-room:] for chat in chats.values()]
        temperatures = [prompts[place].temperature for place in chats]
        fresh = turn or any(temperatures)
        answers = engines.complete(engine, texts, answer_len, temperatures) if fresh else greedy
        for place, answer in zip(list(chats), answers, strict=True):
            tokens[place] += len(answer.tokens) - 1
            taken[place] += answer.steps
            if turn == len(prompts[place].later):
                del chats[place]
                continue
            following = prompts[place].later[turn]
            said = following.answer or tokenizer.decode(answer.tokens, skip_special_tokens=True)
            chats[place].append({"role": "assistant", "content": said})
            chats[place].append({"role": "user", "content": following.text})
        turn += 1
    return workload.ratio(tokens, taken) if any(taken) else (1.0, 0.0)


def _rounds(
    engine: Engine,
    contexts: list[list[int]],
    loads: Sequence[int],
    prompts: Sequence[Prompt],
    held: Sequence[int | None],
) -> list[Rounds]:
    """Collect each round's median step, for each length that is held and each rank's concurrency.

    The lengths take turns, and a machine whose speed drifts gets more rounds.
    """
    timings: list[Rounds] = [{load: [] for load in loads} for _ in held]
    for _, (length, medians) in product(range(MOST_ROUNDS), zip(held, timings, strict=True)):
        for load, earlier in list(medians.items()):
            if len(earlier) >= FEWEST_ROUNDS and _error(earlier) <= PRECISION:
                continue
            if length is not None:
                engines.hold(engine, length)
            batch = contexts[: load * engines.ranks(engine)]
            seconds = steps(engine, batch, MOST_STEPS, [p.temperature for p in prompts])
            if len(seconds) >= FEWEST_STEPS:
                earlier.append(median(seconds))
            elif not earlier:
                del medians[load]
    return timings


def _error(medians: list[float]) -> float:
    mean, error = workload.ratio(medians, [1] * len(medians))
    return error / mean


def steps(
    engine: Engine, prompts: Sequence[list[int]], most: int, temperatures: Sequence[float] = (0,)
) -> list[float]:
    """Time the spans in which every request advanced once, while they were all decoding."""
    taken: list[float] = []
    # The first requests decode for as long as the others take to prefill.
    longest = min(engine.model_config.max_model_len - len(prompts[0]), 4096)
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
