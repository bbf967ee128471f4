"""Sets the fixed length that `vllm-accel tune` chooses against an exhaustive run on the host.

    python -m benchmarks.tuning.tune [--runs N]

The exhaustive run shares none of tune's estimates. It tries more draft lengths, and counts whole
answers against the clock, prefill included, with a new request sent whenever one ends. Its engines
stay loaded and take turns, so that a passing disturbance falls on all of them. Both leave out our
Triton backend, which the host can only interpret.
"""

import argparse
import json
import os
import shlex
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.remote import remote
from benchmarks.tuning.closed_loop import ClosedLoop
from benchmarks.tuning.models import DRAFT, vllm_accel_json
from vllm_accel import settings

LENGTHS, ROUNDS = range(6), 5
# For each concurrency, the answers to wait for.
REQUESTS = {1: 3, 4: 8, 16: 20}

Config = dict[str, Any] | None


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1, help="how often tune makes its choice")
    runs = parser.parse_args().runs
    os.environ[settings.ATTENTION_BACKEND.name] = "HOST_ATTN"
    os.environ[settings.DRAFT_LOOKUP.name] = "off"  # The exhaustive run has none.
    os.environ[settings.DRAFT_LENGTH.name] = "fixed"
    os.environ[settings.TUNING_DIR.name] = str(folder)
    choices = [_tune() for _ in range(runs)]

    os.environ[settings.TUNING_DIR.name] = os.devnull
    fixed = [_config(length) for length in LENGTHS]
    rates = _race(fixed)
    best_fixed = max(fixed, key=lambda each: _score(rates[_name(each)]))

    # Measured anew, since whatever won above was partly lucky.
    scores = {name: _score(each) for name, each in _race([best_fixed, *choices]).items()}
    best = max(scores, key=scores.__getitem__)
    for name in map(_name, choices):
        print(f"tune chose {name}: {scores[name] / scores[best]:.1%} of the best, {best}")


def _tune() -> Config:
    start = time.perf_counter()
    tuned = vllm_accel_json("tune", DRAFT)
    print(f"tune took {time.perf_counter() - start:.0f} s:", *tuned["trials"], sep="\n", flush=True)
    return json.loads(shlex.split(tuned["command"])[-1]) if tuned["best"]["draft_length"] else None


def _race(configs: list[Config]) -> dict[str, dict[int, float]]:
    """Tokens a second, by setting and concurrency."""
    taken: dict[tuple[str, int], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        field = {
            name: stack.enter_context(remote(ClosedLoop, config))
            for name, config in {_name(each): each for each in configs}.items()
        }
        for turn in range(ROUNDS):
            for concurrency, requests in REQUESTS.items():
                for name, engine in field.items():
                    job = concurrency, requests, turn * requests
                    taken[name, concurrency].append(engine("tokens_per_second", *job))
    rates = {
        name: {n: statistics.harmonic_mean(taken[name, n]) for n in REQUESTS} for name in field
    }
    for name, each in rates.items():
        listed = ", ".join(f"{rate:.0f} at {n}" for n, rate in each.items())
        print(f"{name}: {listed}; geometric mean {_score(each):.0f} tokens/s", flush=True)
    return rates


def _score(rates: dict[int, float]) -> float:
    return statistics.geometric_mean(rates.values())


def _config(length: int) -> Config:
    config = {"method": "eagle3", "model": str(DRAFT), "num_speculative_tokens": length}
    return config if length else None


def _name(config: Config) -> str:
    return f"draft length {config['num_speculative_tokens']}" if config else "no draft"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
