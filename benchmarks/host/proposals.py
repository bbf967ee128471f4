"""Measures lookup and the draft's window on the host, with the demo's model and one request.

    python -m benchmarks.host.proposals PROMPT_FILE

The engines stay loaded and take turns on each prompt. A time includes reading the prompt.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain, cycle, islice

from benchmarks.host.edits import EDITS
from benchmarks.host.engine import Engine, Throughput
from benchmarks.remote import remote
from vllm_accel import settings
from vllm_accel.platforms.host.resources import thread_count
from vllm_accel.tools import demo, workload
from vllm_accel.tools.demo import MAX_MODEL_LEN
from vllm_accel.tools.prompt_files import read_prompts

NEW_TOKENS, LONG_CONTEXT, LONG_PROMPTS, WINDOW = 128, 4000, 8, 256
LOOKUP = {settings.DRAFT_LOOKUP.name: "on"}
# The draft length, whether it is ngram, and the variables.
ENGINES: dict[str, tuple[int, bool, dict[str, str]]] = {
    "plain": (0, False, {}),
    **{f"Eagle3, K={k}": (k, False, {}) for k in (2, 5)},
    **{f"with lookup, K={k}": (k, False, LOOKUP) for k in (2, 3, 5)},
    "ngram, K=5": (5, True, {}),
    "with a window, K=2": (2, False, {settings.DRAFT_WINDOW.name: str(WINDOW)}),
}
FOR_EDITS = tuple(name for name in ENGINES if "window" not in name)
FOR_CHAT = ("plain", "Eagle3, K=2", "with lookup, K=2", "with lookup, K=3")
FOR_LONG = ("Eagle3, K=2", "with a window, K=2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", metavar="PROMPT_FILE", help="chat prompts, such as MT-Bench's")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth of them")
    tables = ["edits", "chat", "long"]
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    arguments = parser.parse_args()

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(demo.TARGET)
    every, edits = (
        workload.tokenize(each, tokenizer, MAX_MODEL_LEN - NEW_TOKENS)
        for each in (read_prompts(arguments.prompts), EDITS)
    )
    # Other questions, none of them twice, and then the one to answer.
    filler = list(islice(cycle(chain.from_iterable(every)), LONG_CONTEXT))
    chosen = every[:: max(len(every) // LONG_PROMPTS, 1)][:LONG_PROMPTS]
    long = [(filler + prompt)[-(LONG_CONTEXT - NEW_TOKENS // 2) :] for prompt in chosen]
    os.environ.update(OMP_NUM_THREADS=str(thread_count()), VLLM_ACCEL_PLATFORM="host")

    if "edits" in arguments.only:
        _compare("Edits, each to its own end", FOR_EDITS, edits, whole=False)
    if "chat" in arguments.only:
        _compare("Chat", FOR_CHAT, every[:: arguments.every])
    if "long" in arguments.only:
        _compare(f"{LONG_CONTEXT:,} tokens", FOR_LONG, long)


def _compare(
    title: str, names: Sequence[str], prompts: Sequence[list[int]], whole: bool = True
) -> None:
    totals: dict[str, Throughput] = defaultdict(Throughput)
    with ExitStack() as stack:
        engines = {}
        for name in names:
            length, ngram, variables = ENGINES[name]
            engines[name] = stack.enter_context(remote(Engine, length, ngram, variables=variables))
            engines[name]("time", [max(prompts, key=len)], 8)  # It records its graphs.
        for prompt in prompts:
            for name, engine in engines.items():
                totals[name] += engine("time", [prompt], NEW_TOKENS, whole)
    first = next(iter(totals.values())).tokens_per_second
    print(f"\n{title:<28}{'tokens a step':>14}{'tokens/s':>10}{'against the first':>19}")
    for name, tally in totals.items():
        a_step, rate = 1 + sum(tally.acceptance(ENGINES[name][0])), tally.tokens_per_second
        print(f"{name:<28}{a_step:>14.2f}{rate:>10.1f}{rate / first:>18.2f}x", flush=True)


if __name__ == "__main__":
    main()
