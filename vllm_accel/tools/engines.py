"""An engine from the flags of `vllm serve`, stepped by hand in this process."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_accel.compat.configs import Fields
from vllm_accel.methods import EAGLE3, Method
from vllm_accel.tools import serve_command
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig
    from vllm.v1.engine.llm_engine import LLMEngine

SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"

_request_numbers = itertools.count()


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    steps: int = -1
    """Those after the one that gave the first token."""


def arguments(target: str, flags: Sequence[str]) -> "EngineArgs":
    """Raises UsageError."""
    from vllm.engine.arg_utils import EngineArgs

    found = EngineArgs.from_cli_args(serve_command.parse(target, flags))
    if found.data_parallel_size > 1:
        raise UsageError("One engine is measured, so leave out --data-parallel-size.")
    if found.skip_tokenizer_init:
        raise UsageError("The prompts are text, so leave out --skip-tokenizer-init.")
    found.disable_log_stats, found.stream_interval = True, 1
    return found


def speculative(arguments: "EngineArgs", draft: str | None, method: Method = EAGLE3) -> Fields:
    """The user's speculative config, for this draft and with no length."""
    given = arguments.speculative_config or {}
    ours = {"method": method.name} | ({"model": draft} if draft else {})
    left_out = ("method", "model", "num_speculative_tokens", SCHEDULE_KEY)
    return ours | {key: value for key, value in given.items() if key not in left_out}


def config(arguments: "EngineArgs") -> "VllmConfig":
    """With a server's defaults, which differ from those of `vllm.LLM`."""
    from vllm.usage.usage_lib import UsageContext

    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def start(arguments: "EngineArgs") -> "LLMEngine":
    """An LLMEngine whose core is in this process, so that a step is one call and errors arrive."""
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.llm_engine import LLMEngine

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)


@contextmanager
def running(
    engine: "LLMEngine",
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperatures: Sequence[float] = (0,),
    **sampling: object,
) -> Iterator[list[str]]:
    """Submit requests and give their ids. Those still running at the end are aborted."""
    from vllm import SamplingParams

    names = [f"accel-{next(_request_numbers)}" for _ in prompts]
    rendered = engine.renderer.render_cmpl([{"prompt_token_ids": each} for each in prompts])
    shared = {"max_tokens": max_tokens, "detokenize": False, **sampling}
    for name, prompt, temperature in zip(names, rendered, itertools.cycle(temperatures)):
        engine.add_request(name, prompt, SamplingParams(temperature=temperature, **shared))
    try:
        yield names
    finally:
        engine.abort_request(names)


def complete(
    engine: "LLMEngine",
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperatures: Sequence[float] = (0,),
    **sampling: object,
) -> list[Answer]:
    with running(engine, prompts, max_tokens, temperatures, **sampling) as names:
        answers = {name: Answer() for name in names}
        while engine.has_unfinished_requests():
            for output in engine.step():
                answer, completion = answers[output.request_id], output.outputs[0]
                answer.steps += 1
                if output.finished:
                    answer.tokens = list(completion.token_ids)
                    answer.logprobs = [
                        {token: each.logprob for token, each in place.items()}
                        for place in completion.logprobs or ()
                    ]
    return list(answers.values())
