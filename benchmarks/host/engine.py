"""The demo's engine as a contestant."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_accel.tools import demo, engines


@dataclass(frozen=True)
class Throughput:
    tokens: int = 0
    seconds: float = 0.0
    accepted: Counter[int] = field(default_factory=Counter)
    """How many steps accepted no draft token, one, two and so on."""

    def __add__(self, other: "Throughput") -> "Throughput":
        return Throughput(
            self.tokens + other.tokens, self.seconds + other.seconds, self.accepted + other.accepted
        )

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    def acceptance(self, positions: int) -> list[float]:
        """For each position of a draft, the share of steps that accepted it."""
        return [
            sum(steps for count, steps in self.accepted.items() if count > position)
            / max(self.accepted.total(), 1)
            for position in range(positions)
        ]


class Engine:
    def __init__(self, speculative_tokens: int, ngram: bool = False) -> None:
        self._engine = demo.start("ngram" if ngram else "eagle3", speculative_tokens)

    def time(
        self,
        prompts: Sequence[list[int]],
        new_tokens: int,
        whole: bool = True,
        temperature: float = 0,
    ) -> Throughput:
        """Answer all in one batch. With `whole`, each prompt gets exactly that many tokens."""
        start = time.perf_counter()
        answers = engines.complete(
            self._engine, prompts, new_tokens, [temperature], ignore_eos=whole
        )
        seconds = time.perf_counter() - start
        # A first step has no draft, and a last one may be cut short.
        accepted = Counter(gain - 1 for answer in answers for gain in answer.gains[1:-1])
        return Throughput(sum(len(answer.tokens) for answer in answers), seconds, accepted)
