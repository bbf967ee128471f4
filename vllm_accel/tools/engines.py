"""An engine from the flags of `vllm serve`, stepped by hand from this process."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from vllm_accel.compat import lengths
from vllm_accel.compat.configs import Fields
from vllm_accel.tools import serve_command
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm import EngineArgs, LLMEngine
    from vllm.config import VllmConfig

Engine: TypeAlias = "LLMEngine"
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
    all_here = parsed.data_parallel_size_local in (None, parsed.data_parallel_size)
    if parsed.nnodes > 1 or parsed.data_parallel_rank is not None or not all_here:
        raise UsageError(
            "This command starts only a part of a server, and a whole one on one machine is "
            "measured. Leave out --nnodes and the other --data-parallel flags, and give "
            "--data-parallel-size the number of ranks that fit on this machine."
        )
    if parsed.skip_tokenizer_init:
        raise UsageError("The prompts are text, so leave out --skip-tokenizer-init.")
    parsed.disable_log_stats, parsed.stream_interval = True, 1
    return parsed


def speculative(arguments: "EngineArgs", draft: str | None, method: str = "eagle3") -> Fields:
    """Return the user's speculative config with this draft and method, and with no length."""
    left_out = ("method", "model", "num_speculative_tokens", lengths.TABLE)
    given = {k: v for k, v in (arguments.speculative_config or {}).items() if k not in left_out}
    sizes = NGRAM_SIZES if method == "ngram" and not given.keys() & NGRAM_SIZES.keys() else {}
    return {"method": method} | ({"model": draft} if draft else {}) | given | sizes


def config(arguments: "EngineArgs") -> "VllmConfig":
    """Build the config with a server's defaults, which differ from those of `vllm.LLM`."""
    from vllm.usage.usage_lib import UsageContext

    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def start(arguments: "EngineArgs") -> Engine:
    """Start an engine whose core is in this process, so that a step is one call.

    Data-parallel ranks of a dense model share nothing, so one stands for all. Those of an MoE model
    share their experts, so all of them start, each in its own process, as a server's do.
    """
    from vllm import LLMEngine
    from vllm.usage.usage_lib import UsageContext

    in_step = arguments.data_parallel_size > 1 and arguments.create_model_config().is_moe
    if not in_step:
        arguments.data_parallel_size, arguments.data_parallel_size_local = 1, None
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1" if in_step else "0"
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    if in_step:  # Older releases wake the idle ranks only once all have had a request.
        complete(engine, [[0]] * ranks(engine), 1)
    return engine


def ranks(engine: Engine) -> int:
    return engine.vllm_config.parallel_config.data_parallel_size


def _each_rank(engine: Engine) -> Iterator[int]:
    """Point the engine's client at each data-parallel rank in turn, and leave it at the first."""
    for rank in reversed(range(ranks(engine))):
        if ranks(engine) > 1:
            engine.engine_core.core_engine = engine.engine_core.core_engines[rank]
        yield rank


def hold(engine: Engine, length: int | None) -> None:
    """Keep an engine whose draft length is `auto` at one length, or with None let it choose."""
    if ranks(engine) == 1:
        engine.engine_core.engine_core.accel_hold(length)
        return
    for _ in _each_rank(engine):
        # Ranks that wake agree on a length at once, and others only every few dozen steps.
        while engine.engine_core.call_utility("has_work"):
            pass
        engine.engine_core.call_utility("accel_hold", length)


@contextmanager
def running(
    engine: Engine,
    prompts: Sequence[list[int]],
    max_tokens: int,
    temperatures: Sequence[float] = (0,),
    **sampling: object,
) -> Iterator[list[str]]:
    """Deal requests out to the ranks, and give their ids. Those left at the end are aborted."""
    from vllm import SamplingParams

    names = [f"accel-{next(_request_numbers)}" for _ in prompts]
    rendered = engine.renderer.render_cmpl([{"prompt_token_ids": ids} for ids in prompts])
    shared = {"max_tokens": max_tokens, "detokenize": False, **sampling}
    requests = list(zip(names, rendered, itertools.cycle(temperatures)))
    for rank in _each_rank(engine):
        for name, prompt, temperature in requests[rank :: ranks(engine)]:
            engine.add_request(name, prompt, SamplingParams(temperature=temperature, **shared))
    try:
        yield names
    finally:
        for rank in _each_rank(engine):
            engine.abort_request(names[rank :: ranks(engine)])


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
        while engine.get_num_unfinished_requests():
            for output in engine.step():
                answer, completion = answers[output.request_id], output.outputs[0]
                answer.gains.append(len(completion.token_ids) - len(answer.tokens))
                answer.tokens = list(completion.token_ids)
                for place in (completion.logprobs or ()) if output.finished else ():
                    answer.logprobs.append({token: p.logprob for token, p in place.items()})
                on_step(answer.tokens)
    return list(answers.values())
