"""A server whose step times come from a roofline model. Nothing here is measured on a card."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_accel.runtime.length.controller import Controller, Load

# The shares of the data sheet's figures that kernels are taken to reach.
BANDWIDTH_REACHED, ARITHMETIC_REACHED = 0.7, 0.5
SECONDS_A_LAYER = 50e-6  # for launches and collectives
GRAPH_TOKENS, SECONDS_A_LAYER_OUTSIDE_GRAPHS = 512, 400e-6
NOISE, DRIFT, STALLS, STALL = 0.05, 0.01, 0.01, 4
PROMPT, ANSWER, CHUNK, REQUESTS_A_CLIENT = 512, 600, 2048, 64


@dataclass(frozen=True)
class Cards:
    bytes_a_second: float
    flops: float


@dataclass(frozen=True)
class Target:
    """In bfloat16, with a draft of one layer."""

    layers: int
    dense: float
    """The parameters that every token takes."""
    cache_bytes: float
    """Of one token."""
    experts: float = 0
    routed_share: float = 0

    def seconds(self, cards: Cards, tokens: int, cached: float) -> float:
        read = self.dense + self.experts * (1 - (1 - self.routed_share) ** tokens)
        bandwidth = cards.bytes_a_second * BANDWIDTH_REACHED
        flops = 2 * tokens * (self.dense + self.experts * self.routed_share)
        weights = np.hypot(2 * read / bandwidth, flops / (cards.flops * ARITHMETIC_REACHED))
        device = weights + cached * self.cache_bytes / bandwidth + self.layers * SECONDS_A_LAYER
        outside = tokens > GRAPH_TOKENS
        return max(float(device), outside * self.layers * SECONDS_A_LAYER_OUTSIDE_GRAPHS)

    def step(self, cards: Cards, requests: int, length: int, prompt: int, cached: float) -> float:
        target = self.seconds(cards, requests * (1 + length) + prompt, cached)
        # With its head, a draft's pass costs about three layers. The first runs at any length.
        one_pass = 3 * self.seconds(cards, requests, cached) / self.layers
        return target + one_pass * max(length, 1)


# Eight cards of each kind.
CARDS = {"MI300X": Cards(8 * 5.3e12, 8 * 1307e12), "910B": Cards(8 * 1.6e12, 8 * 313e12)}
TARGETS = {
    "Llama-3.3-70B": Target(80, 70e9, 327_680),
    "Qwen3-235B-A22B": Target(94, 8e9, 192_512, 227e9, 8 / 128),
}


def serve(
    cards: Cards,
    target: Target,
    phases: Sequence[tuple[int, int]],
    policy: Controller | Callable[[int], int],
    rate: float = 0.7,
    seed: int = 0,
) -> float:
    """Return the tokens a second of a closed loop. A phase is its clients, and the tokens of each.

    `rate` is the mean chance that a draft token is accepted, and each request has its own. Every
    policy gets the same requests. The controller sees the times with noise, and the result is
    without it. Steps overlap as under async scheduling, so those beside a change are not timed.
    """
    random, most = np.random.default_rng(seed), max(clients for clients, _ in phases)
    rates = random.beta(12 * rate, 12 * (1 - rate), (most, REQUESTS_A_CLIENT))
    answers = random.integers(1, 2 * ANSWER, (most, REQUESTS_A_CLIENT))
    turn, context = np.zeros(most, int), PROMPT + random.integers(0, ANSWER, most)
    chance, left = rates[:, 0].copy(), answers[:, 0].copy()
    tokens = seconds = pace = 0.0
    length = steady = unread = 0
    for clients, each in phases:
        end = tokens + clients * each
        while tokens < end:
            prompt, cached = min(unread, CHUNK), int(context[:clients].sum())
            took = target.step(cards, clients, length, prompt, cached)
            accepted = np.minimum(random.geometric(1 - chance[:clients]) - 1, length)
            tokens, seconds, unread = (
                tokens + clients + accepted.sum(),
                seconds + took,
                unread - prompt,
            )
            left[:clients] -= accepted + 1
            context[:clients] += accepted + 1
            for client in np.flatnonzero(left <= 0):
                turn[client] = request = (turn[client] + 1) % REQUESTS_A_CLIENT
                chance[client], left[client] = rates[client, request], answers[client, request]
                context[client], unread = PROMPT, unread + PROMPT

            if isinstance(policy, Controller):
                pace = 0.99 * pace + random.normal(0, DRIFT)
                delay = STALL if random.random() < STALLS else np.exp(random.normal(0, NOISE))
                load = Load(clients, cached // clients)
                policy.count(length, Counter(accepted.tolist()))
                if steady >= 2:
                    policy.time(load, length, took * delay * np.exp(pace), prompt)
                following = policy.choose(load)
            else:
                following = policy(clients)
            length, steady = following, steady + 1 if following == length else 0
    return float(tokens / seconds)
