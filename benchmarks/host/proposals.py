"""Measures lookup, the draft's window and sampled drafts on the host, with the demo's model.

    python -m benchmarks.host.proposals PROMPT_FILE

The engines stay loaded and take turns on each prompt. A time includes reading the prompt.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, cycle, islice

from benchmarks.host.edits import EDITS
from benchmarks.host.engine import Engine, Throughput
from benchmarks.remote import remote
from vllm_accel import settings
from vllm_accel.compat.configs import Fields
from vllm_accel.platforms.host.resources import thread_count
from vllm_accel.tools import demo, engines, workload
from vllm_accel.tools.demo import MAX_MODEL_LEN
from vllm_accel.tools.prompt_files import read_prompts

NEW_TOKENS, LONG_CONTEXT, LONG_PROMPTS, WINDOW = 128, 4000, 8, 256
LOOKUP = {settings.DRAFT_LOOKUP.name: "on"}
EAGLE3: Fields = {"method": "eagle3", "model": str(demo.DRAFT)}
PERFECT: Fields = {"method": "draft_model", "model": demo.TARGET}
PROBABILISTIC = EAGLE3 | {"draft_sample_method": "probabilistic"}
# The draft length, the rest of the speculative config, and the variables.
ENGINES: dict[str, tuple[int, Fields, dict[str, str]]] = {
    "plain": (0, {}, {}),
    **{f"eagle3-{k}": (k, EAGLE3, {}) for k in (2, 3, 5)},
    **{f"lookup-{k}": (k, EAGLE3, LOOKUP) for k in (2, 3, 5)},
    "ngram-5": (5, {"method": "ngram", **engines.NGRAM_SIZES}, {}),
    "window-2": (2, EAGLE3, {settings.DRAFT_WINDOW.name: str(WINDOW)}),
    "perfect-3": (3, PERFECT, {}),
    "perfect-lookup-3": (3, PERFECT, LOOKUP),
    "probabilistic-3": (3, PROBABILISTIC, {}),
    "block-3": (3, {**PROBABILISTIC, "rejection_sample_method": "block"}, {}),
}
TABLES = {
    "edits": ("plain", "eagle3-2", "eagle3-5", "lookup-2", "lookup-3", "lookup-5", "ngram-5"),
    "chat": ("plain", "eagle3-2", "lookup-2", "lookup-3"),
    "long": ("eagle3-2", "window-2"),
    "perfect": ("perfect-3", "perfect-lookup-3"),
    "sampled": ("eagle3-3", "probabilistic-3", "block-3"),
}


@dataclass(frozen=True)
class Traffic:
    title: str
    prompts: Sequence[list[int]]
    whole: bool = True
    temperature: float = 0


class Configured(Engine):
    def __init__(self, length: int, config: Fields) -> None:
        flags = f"--max-model-len={MAX_MODEL_LEN}", "--no-enable-prefix-caching"
        arguments = engines.arguments(demo.TARGET, flags)
        arguments.speculative_config = (
            config | {"num_speculative_tokens": length} if length else None
        )
        self._engine = engines.start(arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", metavar="PROMPT_FILE", help="chat prompts, such as MT-Bench's")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth of them")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="in place of a table's own")
    parser.add_argument("--at-once", type=int, default=1, metavar="N", help="requests in a batch")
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

    chat = Traffic("Chat", every[:: arguments.every])
    editing = Traffic("Edits, each to its own end", edits, whole=False)
    traffic = {
        "edits": [editing],
        "chat": [chat],
        "long": [Traffic(f"{LONG_CONTEXT:,} tokens", long)],
        "perfect": [editing, chat],
        "sampled": [Traffic(f"Temperature {t}", chat.prompts, temperature=t) for t in (0.7, 1.0)],
    }
    for table in arguments.only:
        _compare(arguments.engines or TABLES[table], traffic[table], arguments.at_once)


def _compare(names: Sequence[str], traffic: Sequence[Traffic], at_once: int) -> None:
    with ExitStack() as stack:
        loaded = {}
        for name in names:
            length, config, variables = ENGINES[name]
            engine = stack.enter_context(remote(Configured, length, config, variables=variables))
            engine("time", [max(traffic[0].prompts, key=len)], 8)  # It records its graphs.
            loaded[name] = engine
        for part in traffic:
            totals: dict[str, Throughput] = defaultdict(Throughput)
            for start in range(0, len(part.prompts), at_once):
                batch = part.prompts[start : start + at_once]
                for name, engine in loaded.items():
                    totals[name] += engine("time", batch, NEW_TOKENS, part.whole, part.temperature)
            _show(part.title, totals)


def _show(title: str, totals: dict[str, Throughput]) -> None:
    first = next(iter(totals.values())).tokens_per_second
    print(f"\n{title:<28}{'tokens a step':>14}{'tokens/s':>10}{'against the first':>19}")
    for name, tally in totals.items():
        a_step, rate = 1 + sum(tally.acceptance(ENGINES[name][0])), tally.tokens_per_second
        print(f"{name:<28}{a_step:>14.3f}{rate:>10.1f}{rate / first:>18.2f}x", flush=True)


if __name__ == "__main__":
    main()
