"""Times VLLM_ACCEL_DRAFT_LENGTH=auto on the host, against each fixed length and plain decoding.

    python -m benchmarks.length.host PROMPT_FILE

The load swings from 1 request at once to 32 and back, and each load lasts about as long as the
others. The contestants take turns on each batch, in a rotating order. Two engines are loaded: a
plain one, and one with the demo's draft and lookup, which is held at each fixed length in turn. The
controller learns only in its own turns. It first goes through the swing alone, from nothing, and
that is reported as "cold". A time includes reading the prompts.
"""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice, product
from statistics import geometric_mean
from typing import Any

from benchmarks.host.edits import EDITS
from benchmarks.host.engine import Engine, Throughput
from benchmarks.remote import Remote, remote
from vllm_accel import settings
from vllm_accel.plan.lengths import candidates
from vllm_accel.platforms.host.resources import thread_count
from vllm_accel.runtime.length.scheduling import DraftLength
from vllm_accel.tools import demo, workload
from vllm_accel.tools.prompt_files import read_prompts

NEW_TOKENS = 64
BATCHES = {1: 6, 4: 2, 16: 1, 32: 1}
"""How many batches a load has on the way up, and again on the way down."""
PLAIN, COLD, AUTO = "plain", "cold", "auto"
Batch = list[list[int]]


class Varying(Engine):
    """It also adds up the time in the controller and its hooks, without that in vLLM's code."""

    def __init__(self, ceiling: int) -> None:
        self._spent = 0.0
        self._steps: Counter[int] = Counter()
        for name in ("_schedule", "_choose", "_observe"):
            setattr(DraftLength, name, self._timed(getattr(DraftLength, name)))
        super().__init__(ceiling)
        self._length = self._engine.engine_core.engine_core.scheduler.accel_length

    def turn(self, length: int | None, *job: Any) -> tuple[Throughput, float, Counter[int]]:
        """Also return the controller's seconds, and the steps at each length."""
        self._length.hold(length)
        self._spent, self._steps = 0.0, Counter()
        return self.time(*job), self._spent, self._steps

    def _timed(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def count(sign: int, call: Callable[..., Any], *args: Any) -> Any:
            began, result = time.perf_counter(), call(*args)
            self._spent += sign * (time.perf_counter() - began)
            return result

        def timed(length: DraftLength, upstream: Callable[..., Any], *args: Any) -> Any:
            self._steps[length.verified] += wrapper.__name__ == "_choose"
            return count(1, wrapper, length, lambda *given: count(-1, upstream, *given), *args)

        return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", metavar="PROMPT_FILE", help="chat prompts, such as MT-Bench's")
    parser.add_argument("--only", choices=["chat", "edits"])
    parser.add_argument("--loads", nargs="+", type=int, choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--ceiling", type=int, choices=(3, 4, 5), default=3)
    parser.add_argument("--swings", type=int, default=1)
    parser.add_argument("--lookup", choices=settings.DRAFT_LOOKUP.values, default="on")
    arguments = parser.parse_args()

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(demo.TARGET)
    os.environ.setdefault("OMP_NUM_THREADS", str(thread_count()))
    os.environ[settings.PLATFORM.name] = "host"
    variables = {settings.DRAFT_LENGTH.name: AUTO, settings.DRAFT_LOOKUP.name: arguments.lookup}
    swings = [*arguments.loads, *reversed(arguments.loads[:-1])] * arguments.swings
    with remote(Engine, 0) as plain:
        for title, texts in {"chat": read_prompts(arguments.prompts), "edits": EDITS}.items():
            if arguments.only in (None, title):
                prompts = workload.tokenize(texts, tokenizer, demo.MAX_MODEL_LEN - NEW_TOKENS)
                with remote(Varying, arguments.ceiling, variables=variables) as varying:
                    batches = list(_batches(prompts, swings))
                    _race(title, plain, varying, batches, candidates(arguments.ceiling))


def _batches(prompts: Batch, loads: Sequence[int]) -> Iterator[Batch]:
    """Take every seventh prompt, since a file may have them in the order of their subjects."""
    following = islice(cycle(prompts), 0, None, 7)
    for load in loads:
        for _ in range(BATCHES[load]):
            yield list(islice(following, load))


def _race(
    title: str, plain: Remote, varying: Remote, batches: list[Batch], lengths: Sequence[int]
) -> None:
    fixed = {f"K={length}": length for length in lengths}
    whole = title == "chat"  # What a model adds after the end of an edit is no edit.
    plain("time", batches[0], 8)
    for length in fixed.values():  # The first steps record graphs.
        varying("turn", length, batches[0], 8)
    totals: dict[int | str, dict[str, Throughput]] = defaultdict(lambda: defaultdict(Throughput))
    used: dict[int, Counter[int]] = defaultdict(Counter)
    spent: dict[int, float] = defaultdict(float)
    for batch, names in [*product(batches, [[COLD]]), *zip(batches, _orders(fixed), strict=False)]:
        load = len(batch)
        for name in names:
            if name == PLAIN:
                tally = plain("time", batch, NEW_TOKENS, whole)
            else:
                tally, seconds, steps = varying("turn", fixed.get(name), batch, NEW_TOKENS, whole)
                if name == AUTO:
                    used[load], spent[load] = used[load] + steps, spent[load] + seconds
            totals[load][name] += tally
            totals["swing"][name] += tally
            print(f"{name} at {load}: {tally.tokens_per_second:.1f} tokens/s", file=sys.stderr)
    _report(title, totals, list(fixed))
    for load, steps in used.items():
        share = spent[load] / totals[load][AUTO].seconds
        print(f"At {load}, the controller took {share:.2%}, and chose {sorted(steps.items())}.")


def _orders(fixed: Iterable[str]) -> Iterator[list[str]]:
    names = [PLAIN, AUTO, *fixed]
    while True:
        yield (names := names[1:] + names[:1])


def _report(title: str, totals: dict[int | str, dict[str, Throughput]], fixed: list[str]) -> None:
    columns = [*fixed, COLD, AUTO, "of best"]
    print(f"\n{title:<8}{'plain, tokens/s':>16}{''.join(f'{name:>9}' for name in columns)}")
    against_three = []
    for load in sorted(totals, key=lambda load: load == "swing"):
        rates = {name: tally.tokens_per_second for name, tally in totals[load].items()}
        ratios = [rates[name] / rates[PLAIN] for name in (*fixed, COLD, AUTO)]
        ratios.append(rates[AUTO] / max(rates[name] for name in fixed))
        print(f"{load:<8}{rates[PLAIN]:>16.1f}{''.join(f'{ratio:>8.2f}x' for ratio in ratios)}")
        against_three += [rates[AUTO] / rates["K=3"]] * (load != "swing")
    print(f"auto is {geometric_mean(against_three):.2f}x of K=3, over the loads.", flush=True)
    loads = [totals[load] for load in totals if load != "swing"]
    best = (max((at[name] for name in fixed), key=lambda t: t.tokens_per_second) for at in loads)
    single = max(totals["swing"][name].tokens_per_second for name in fixed)
    bound = sum(best, Throughput()).tokens_per_second / single
    print(f"The best fixed length for each load would be {bound:.2f}x of the best single one.")


if __name__ == "__main__":
    main()
