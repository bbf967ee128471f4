"""Loads `vllm serve` with Eagle3 on loopback, and checks every answer and the server's memory.

    python -m benchmarks.host.load [--minutes 10]

32 clients stream at once and cancel one stream in four. The cache is too small for them all, so
requests are preempted. In float32, each answer must equal transformers'.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass

import openai
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.host import peers
from tests.support.server import Server, serve
from vllm_accel.tools import demo, workload

CLIENTS, CANCELLED_SHARE, NEW_TOKENS = 32, 0.25, 48
FLAGS = (
    "--dtype=float32",
    "--max-model-len=256",
    "--block-size=16",
    f"--kv-cache-memory-bytes={48 << 20}",
)


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    answer: list[int]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=int, default=10)
    minutes = parser.parse_args().minutes
    cases = _from_transformers()
    eagle3 = {"method": "eagle3", "model": str(demo.DRAFT), "num_speculative_tokens": 3}
    with (
        redirect_stdout(sys.stderr),  # the server's log
        serve(demo.TARGET, *FLAGS, "--speculative-config", json.dumps(eagle3)) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        end = time.monotonic() + 60 * minutes
        clients = [pool.submit(_client, server, cases, seed, end) for seed in range(CLIENTS)]
        memory = []
        for _ in range(minutes):
            time.sleep(60)
            memory.append(_resident_megabytes(server))
            print(f"Minute {len(memory)}: {memory[-1]} MB")
        outcomes = sum((client.result() for client in clients), Counter[str]())
        time.sleep(10)  # for the last cancellations to arrive
        metrics = _metrics(server)

    left = metrics["vllm:num_requests_running"] + metrics["vllm:num_requests_waiting"]
    for outcome in ("right", "cancelled", "wrong", "lost"):
        print(f"Answers {outcome}: {outcomes[outcome]}")
    print(f"Preemptions: {metrics['vllm:num_preemptions_total']:.0f}")
    print(
        f"Left afterwards: {left:.0f} requests, {metrics['vllm:kv_cache_usage_perc']:.0%} of cache"
    )
    print(f"Resident memory by minute, MB: {', '.join(map(str, memory))}")
    return 1 if outcomes["wrong"] or outcomes["lost"] or left else 0


def _from_transformers() -> list[Case]:
    from transformers import AutoTokenizer

    model, cases = peers.load(torch.float32), []
    for ids in workload.tokenize(
        workload.BUILT_IN, AutoTokenizer.from_pretrained(demo.TARGET), 128
    ):
        output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=NEW_TOKENS)
        cases.append(Case(ids, output[0, len(ids) :].tolist()))
    return cases


def _client(server: Server, cases: list[Case], seed: int, end: float) -> Counter[str]:
    dice, client, outcomes = random.Random(seed), server.client, Counter[str]()
    while time.monotonic() < end:
        case = dice.choice(cases)
        cancel_at = dice.randrange(len(case.answer)) if dice.random() < CANCELLED_SHARE else None
        try:
            outcomes[_ask(client, case, cancel_at)] += 1
        except openai.APIError:
            outcomes["lost"] += 1
    return outcomes


def _ask(client: openai.OpenAI, case: Case, cancel_at: int | None) -> str:
    tokens: list[int] = []
    with client.completions.create(
        model=demo.TARGET,
        prompt=case.prompt,
        max_tokens=NEW_TOKENS,
        temperature=0,
        stream=True,
        extra_body={"return_token_ids": True},
    ) as stream:
        for chunk in stream:
            tokens += getattr(chunk.choices[0], "token_ids", None) or []
            if tokens != case.answer[: len(tokens)]:
                return "wrong"
            if cancel_at is not None and len(tokens) >= cancel_at:
                return "cancelled"
    return "right" if tokens == case.answer else "lost"


def _resident_megabytes(server: Server) -> int:
    front = psutil.Process(server.pid)
    return sum(each.memory_info().rss for each in (front, *front.children(recursive=True))) // 10**6


def _metrics(server: Server) -> dict[str, float]:
    families = text_string_to_metric_families(server.get("/metrics"))
    return {sample.name: sample.value for family in families for sample in family.samples}


if __name__ == "__main__":
    sys.exit(main())
