"""Times plain decoding and Eagle3 on the host, against transformers and llama.cpp.

    python -m benchmarks.host.speed PROMPT_FILE

Every contestant stays loaded in its own process, with the same threads. They take turns on each
prompt, so that a passing disturbance falls on all of them. A time includes reading the prompt.
"""

import argparse
import mmap
import os
import statistics
import sys
import timeit
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.host import peers
from benchmarks.host.engine import Engine, Throughput
from benchmarks.remote import Remote, remote
from vllm_accel.platforms.host.resources import thread_count
from vllm_accel.tools import demo, workload
from vllm_accel.tools.demo import MAX_MODEL_LEN
from vllm_accel.tools.prompt_files import PromptFileError, read_prompts

NEW_TOKENS = 128
CONCURRENCY = 8
LONG_PROMPTS = 4
PLAIN, EAGLE3, LLAMA_CPP = "plain", "Eagle3", "llama.cpp F16"
TRANSFORMERS = ("transformers bfloat16", "transformers float16")

Batch = Sequence[list[int]]
Entry = tuple[Any, ...]  # a contestant's class, and its arguments


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", metavar="PROMPT_FILE", help="text lines, JSON Lines or ShareGPT")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth prompt")
    parser.add_argument("--num-speculative-tokens", type=int, default=demo.SPECULATIVE_TOKENS)
    parser.add_argument("--no-peers", action="store_true", help="time only our two")
    arguments = parser.parse_args()
    try:
        texts = read_prompts(arguments.prompts)[:: arguments.every]
    except PromptFileError as error:
        parser.error(str(error))

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(demo.TARGET)
    prompts = workload.tokenize(texts, tokenizer, MAX_MODEL_LEN - NEW_TOKENS)
    threads = thread_count()
    os.environ.update(OMP_NUM_THREADS=str(threads), VLLM_ACCEL_PLATFORM="host")
    torch.set_num_threads(threads)
    print(f"{len(prompts)} prompts, {NEW_TOKENS} new tokens each, {threads} threads")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        entries = _entries(
            arguments.num_speculative_tokens, not arguments.no_peers, folder, threads
        )
        field = {}
        for name, entry in entries.items():
            print(f"Loading {name}", file=sys.stderr)
            field[name] = stack.enter_context(remote(*entry))
        _compare(field, prompts, arguments.num_speculative_tokens)
    return 0


def _entries(tokens: int, with_peers: bool, folder: Path, threads: int) -> dict[str, Entry]:
    entries: dict[str, Entry] = {PLAIN: (Engine, 0), EAGLE3: (Engine, tokens)}
    if with_peers:
        for name, dtype in zip(TRANSFORMERS, (torch.bfloat16, torch.float16), strict=True):
            entries[name] = (peers.Transformers, dtype)
        if find_spec("llama_cpp") and find_spec("gguf"):
            entries[LLAMA_CPP] = (peers.LlamaCpp, folder, threads)
        else:
            print("Leaving out llama.cpp, which is not installed.", file=sys.stderr)
    return entries


def _compare(field: dict[str, Remote], prompts: list[list[int]], speculative_tokens: int) -> None:
    if TRANSFORMERS[0] in field:  # Which 16-bit type torch is quicker in depends on the processor.
        heat = _race({name: field[name] for name in TRANSFORMERS}, [prompts[:1]], 32)
        del field[min(heat, key=lambda name: heat[name].tokens_per_second)]
    alone = _race(field, [[prompt] for prompt in prompts])
    _report("One request at a time", alone, speculative_tokens)

    weights = sum(weight.nbytes for weight in peers.load(torch.bfloat16).parameters())
    reached, possible = weights * alone[PLAIN].tokens_per_second, _bandwidth(weights)
    print(
        f"Plain decoding reads weights at {reached / 1e9:.1f} GB/s, "
        f"{reached / possible:.0%} of the {possible / 1e9:.1f} GB/s that torch sums memory at."
    )

    ours = {name: field[name] for name in (PLAIN, EAGLE3)}
    starts = range(0, len(prompts), CONCURRENCY)
    batches = [list(islice(cycle(prompts), start, start + CONCURRENCY)) for start in starts]
    _report(f"{CONCURRENCY} requests at once", _race(ours, batches), speculative_tokens)

    # The context that an average step sees, ten times over: other prompts, and then the question.
    length = 10 * (round(statistics.mean(map(len, prompts))) + NEW_TOKENS // 2) - NEW_TOKENS // 2
    length = min(length, MAX_MODEL_LEN - NEW_TOKENS)
    filler = list(islice(cycle(chain.from_iterable(prompts)), length))
    chosen = prompts[:: max(len(prompts) // LONG_PROMPTS, 1)][:LONG_PROMPTS]
    long = [[(filler + prompt)[-length:]] for prompt in chosen]
    quick = {name: field[name] for name in (PLAIN, EAGLE3, LLAMA_CPP) if name in field}
    _report(f"A prompt of {length} tokens", _race(quick, long), speculative_tokens)


def _race(
    field: dict[str, Remote], batches: Sequence[Batch], new_tokens: int = NEW_TOKENS
) -> dict[str, Throughput]:
    for contestant in field.values():  # The first steps record graphs.
        contestant("time", batches[0], new_tokens)
    totals: dict[str, Throughput] = defaultdict(Throughput)
    for done, batch in enumerate(batches):
        print(f"{done}/{len(batches)}", end="\r", file=sys.stderr)
        for name, contestant in field.items():
            tally = contestant("time", batch, new_tokens)
            assert tally.tokens == new_tokens * len(batch)
            totals[name] += tally
    return totals


def _report(title: str, totals: dict[str, Throughput], speculative_tokens: int) -> None:
    rates = {name: tally.tokens_per_second for name, tally in totals.items()}
    print(f"\n{title:<28}{'tokens/s':>9}{'plain is':>10}{'Eagle3 is':>11}")
    for name, rate in rates.items():
        print(f"{name:<28}{rate:>9.1f}{rates[PLAIN] / rate:>9.2f}x{rates[EAGLE3] / rate:>10.2f}x")
    length = 1 + sum(totals[EAGLE3].acceptance(speculative_tokens))
    print(f"Acceptance length {length:.2f} at {speculative_tokens} speculative tokens.", flush=True)


def _bandwidth(size: int) -> float:
    """Bytes a second, at best, over a buffer as large as the weights and on huge pages too."""
    region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    region.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(region, dtype=torch.float32, count=size // 4).uniform_()
    return size / min(timeit.repeat(buffer.sum, number=5, repeat=20)) * 5


if __name__ == "__main__":
    sys.exit(main())
