"""The arguments of paged attention, shared by its C++ and torch forms."""

from dataclasses import dataclass

import torch


@dataclass(eq=False)  # Not frozen: vLLM adds attributes to it, as for Llama 4's chunks.
class RaggedBatch:
    """Requests laid end to end. A request's queries are the last tokens of its context."""

    query_starts: torch.Tensor  # int32 [requests + 1]
    context_lengths: torch.Tensor  # int32 [requests], the queries included
    block_table: torch.Tensor  # int32 [requests, blocks]
    slots: torch.Tensor  # int64 [tokens]: where each new key goes, or negative for nowhere
    causal: bool = True  # False lets each query see all of its request's queries


@dataclass(frozen=True)
class PagedCache:
    keys: torch.Tensor  # [blocks, kv_heads, block_size, head_size]
    values: torch.Tensor  # [blocks, kv_heads, block_size, value_size]


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = 0  # how many tokens a query sees, itself included; 0 for all
    soft_cap: float = 0.0
    sinks: torch.Tensor | None = None  # [heads]: a logit that takes weight and gives no value
    slopes: torch.Tensor | None = None  # [heads]: ALiBi's penalty for each token of distance
    sqrt_distance: bool = False  # ALiBi as Step-1 has it
