"""Whether the weights fit on a device, and how many requests beside them. It is an estimate."""

import bisect
import math
from dataclasses import dataclass, replace

GIB = 1 << 30
RESERVE = 2 * GIB  # for activations, graphs and the collective library
LENGTH_STEP = 1024
TENSOR_PARALLEL_SIZES = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Weights:
    """In bytes, as loaded."""

    dense: float = 0
    experts: float = 0
    expert_count: int = 0


@dataclass(frozen=True)
class Cache:
    """What one model's attention layers keep."""

    full_layers: int = 0
    windowed_layers: int = 0
    window: int = 0
    heads: int = 1
    head_bytes: float = 0
    """For one token in one layer, keys and values together."""

    def page(self, ranks: int) -> float:
        """A rank that gets less than a head keeps a whole one."""
        return math.ceil(self.heads / ranks) * self.head_bytes

    def size(self, tokens: int, ranks: int) -> float:
        kept = self.full_layers * tokens + self.windowed_layers * min(tokens, self.window)
        return kept * self.page(ranks)


@dataclass(frozen=True)
class State:
    """What a request keeps in the recurrent layers."""

    layers: int = 0
    layer_bytes: float = 0
    """Of one copy, over all ranks."""
    copies: int = 1
    block_size: int = 16


@dataclass(frozen=True)
class Deployment:
    weights: Weights
    cache: Cache
    query_heads: int
    length: int
    draft: Weights = Weights()
    draft_cache: Cache = Cache()
    draft_whole: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    prefill_context_parallel: int = 1
    decode_context_parallel: int = 1
    expert_parallel: bool = False
    redundant_experts: int = 0
    offloaded: float = 0
    cache_bytes: int | None = None
    """Where the user has fixed the cache's size."""
    state: State = State()
    draft_length: int = 0
    """Each draft token takes one more copy, so that a rejected one can be undone."""

    @property
    def draft_ranks(self) -> int:
        return 1 if self.draft_whole else self.tensor_parallel

    def weights_on_a_device(self) -> float:
        target = self._share(self.weights, self.tensor_parallel) / self.pipeline_parallel
        return max(0, target - self.offloaded) + self.draft_on_a_device()

    def draft_on_a_device(self) -> float:
        return self._share(self.draft, self.draft_ranks)

    def _share(self, weights: Weights, tensor_ranks: int) -> float:
        # With or without expert parallelism, vLLM spreads the experts over all replicas' ranks.
        ranks = tensor_ranks * self.data_parallel * self.prefill_context_parallel
        share, count = 1 / ranks, weights.expert_count
        if self.expert_parallel and count:
            share = math.ceil((count + self.redundant_experts) / ranks) / count
        return weights.dense / tensor_ranks + weights.experts * share

    def cache_on_a_device(self) -> float:
        ranks = self.tensor_parallel
        target = self.cache.size(self.length, ranks) / self.pipeline_parallel
        draft = self.draft_cache.size(self.length, self.draft_ranks)
        attention = (target + draft) / self.decode_context_parallel
        return attention * self._padding(self._attending) + self.state_on_a_device()

    def state_on_a_device(self) -> float:
        """vLLM gives each copy a page of attention, stretched by whole blocks to hold it."""
        size = self.state.layer_bytes / self.tensor_parallel
        if self._attending and (
            block := self.cache.page(self.tensor_parallel) * self.state.block_size
        ):
            size = math.ceil(size / block) * block
        layers = self.state.layers * self._padding(self.state.layers) / self.pipeline_parallel
        return size * layers * (self.state.copies + self.draft_length)

    @property
    def _attending(self) -> int:
        caches = self.cache, self.draft_cache
        return sum(cache.full_layers + cache.windowed_layers for cache in caches)

    def _padding(self, layers: int) -> float:
        """vLLM fills up both kinds of layer to groups of one size."""
        few, many = sorted((self._attending, self.state.layers))
        group = many if many < 1.5 * few else few
        return math.ceil(layers / group) * group / layers if group else 1

    def requests(self, budget: float | None) -> float:
        """Count the requests of `length` tokens that the cache holds at once."""
        room = self.cache_bytes or (budget or 0) - RESERVE - self.weights_on_a_device()
        return max(room, 0) / max(self.cache_on_a_device(), 1)

    def without_the_draft(self) -> "Deployment":
        return replace(self, draft=Weights(), draft_cache=Cache(), draft_length=0)

    def fits(self, budget: float) -> bool:
        room = budget - RESERVE - self.weights_on_a_device()
        if self.cache_bytes is None:
            return self.cache_on_a_device() <= room
        return self.cache_on_a_device() <= self.cache_bytes <= room

    def longest_length(self, budget: float) -> int | None:
        lengths = range(LENGTH_STEP, self.length, LENGTH_STEP)
        fitting = bisect.bisect(
            lengths, False, key=lambda length: not replace(self, length=length).fits(budget)
        )
        return lengths[fitting - 1] if fitting else None

    def smallest_tensor_parallel_size(self, budget: float) -> int | None:
        sizes = (
            size
            for size in TENSOR_PARALLEL_SIZES
            if size > self.tensor_parallel and self.query_heads % size == 0
        )
        return next((n for n in sizes if replace(self, tensor_parallel=n).fits(budget)), None)
