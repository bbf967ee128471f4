"""The shapes that are measured."""

from dataclasses import dataclass

import torch

from vllm_accel.kernels.verify.problems import Problem, Shape, random_problem

# One rank's share at a usual tensor-parallel size.
MODELS = {
    "llama-3.1-8b-tp1": Shape(heads=32, kv_heads=8, size=128),
    "qwen3-235b-tp4": Shape(heads=16, kv_heads=1, size=128),
    "qwen3-235b-tp8": Shape(heads=8, kv_heads=1, size=128),
    "minimax-m2-tp4": Shape(heads=12, kv_heads=2, size=128),
    "gpt-oss-tp2": Shape(heads=32, kv_heads=4, size=64, sinks=True),
    "gpt-oss-tp2-window": Shape(heads=32, kv_heads=4, size=64, sinks=True, window=128),
    "deepseek-v3-tp8": Shape(heads=16, kv_heads=1, size=512, rope=64),
}


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    context: int  # each request's length, its query tokens included
    tokens: int

    @property
    def shape(self) -> Shape:
        return MODELS[self.model]

    @property
    def cache_bytes(self) -> int:
        return self._bytes(self.context)

    @property
    def live_bytes(self) -> int:
        """The part of the cache that some query token sees, and so the least that can be read."""
        window = self.shape.window or self.context
        return self._bytes(min(self.context, window + self.tokens - 1))

    def _bytes(self, keys: int) -> int:
        shape = self.shape
        elements = shape.size + (shape.rope or shape.size)
        return self.batch * keys * shape.kv_heads * elements * shape.dtype.itemsize

    def problem(self, device: torch.device) -> Problem:
        lengths = [(self.tokens, self.context)] * self.batch
        # vLLM zeroes its cache, and its kernels may rely on that.
        return random_problem(self.shape, lengths, device, unseen_value=0.0)
