"""An engine from the flags of `vllm serve`, stepped by hand in this process."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from vllm_accel.compat.configs import Fields
from vllm_accel.tools import serve_command
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm import EngineArgs, LLMEngine
    from vllm.config import VllmConfig

Engine: TypeAlias = "LLMEngine"
SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"
NGRAM_SIZES = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}

_request_numbers = itertools.count()


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    gains: list[int] = field(default_factory=list)
    """How many tokens each step gave."""

    @property
    def steps(self) -> int:
        """Count the steps after the one that gave the first token."""
        return len(self.gains) - 1


def arguments(target: str, flags: Sequence[str]) -> "EngineArgs":
    """Parse the flags for an engine that is to be measured. Raises UsageError."""
    from vllm import EngineArgs

    parsed = EngineArgs.from_cli_args(serve_command.parse(target, flags))
    if parsed.data_parallel_size > 1:
        raise UsageError("One engine is measured, so leave out --data-parallel-size.")
    if parsed.skip_tokenizer_init:
        raise UsageError("The prompts are text, so leave out --skip-tokenizer-init.")
    parsed.disable_log_stats, parsed.stream_interval = True, 1
    return parsed


def speculative(arguments: "EngineArgs", draft: str | None, method: str = "eagle3") -> Fields:
    """Return the user's speculative config with this draft and method, and with no length."""
    left_out = ("method", "model", "num_speculative_tokens", SCHEDULE_KEY)
    given = {k: v for k, v in (arguments.speculative_config or {}).items() if k not in left_out}
    sizes = NGRAM_SIZES if method == "ngram" and not given.keys() & NGRAM_SIZES.keys() else {}
    return {"method": method} | ({"model": draft} if draft else {}) | given | sizes


def config(arguments: "EngineArgs") -> "VllmConfig":
    """Build the config with a server's defaults, which differ from those of `vllm.LLM`."""
    from vllm.usage.usage_lib import UsageContext

    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def start(arguments: "EngineArgs") -> Engine:
    """Start an engine whose core is in this process, so that a step is one call."""
    from vllm import LLMEngine
    from vllm.usage.usage_lib import UsageContext

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)


@contextmanager
def running(
    engine: Engine,
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperatures: Sequence[float] = (0,),
    **sampling: object,
) -> Iterator[list[str]]:
    """Submit requests and give their ids. Those still running at the end are aborted."""
    from vllm import SamplingParams

    names = [f"accel-{next(_request_numbers)}" for _ in prompts]
    rendered = engine.renderer.render_cmpl([{"prompt_token_ids": ids} for ids in prompts])
    shared = {"max_tokens": max_tokens, "detokenize": False, **sampling}
    for name, prompt, temperature in zip(names, rendered, itertools.cycle(temperatures)):
        engine.add_request(name, prompt, SamplingParams(temperature=temperature, **shared))
    try:
        yield names
    finally:
        engine.abort_request(names)


def complete(
    engine: Engine,
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperatures: Sequence[float] = (0,),
    on_step: Callable[[list[int]], None] = lambda tokens: None,
    **sampling: object,
) -> list[Answer]:
    with running(engine, prompts, max_tokens, temperatures, **sampling) as names:
        answers = {name: Answer() for name in names}
        while engine.has_unfinished_requests():
            for output in engine.step():
                answer, completion = answers[output.request_id], output.outputs[0]
                answer.gains.append(len(completion.token_ids) - len(answer.tokens))
                answer.tokens = list(completion.token_ids)
                for place in (completion.logprobs or ()) if output.finished else ():
                    answer.logprobs.append({token: p.logprob for token, p in place.items()})
                on_step(answer.tokens)
    return list(answers.values())
