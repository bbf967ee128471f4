"""What the kernels and their reference are given."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batch:
    """Requests whose query tokens are the last of their sequences, and are cached already."""

    query_starts: torch.Tensor  # [requests + 1]; a request may have no tokens
    seq_lens: torch.Tensor  # [requests]
    block_table: torch.Tensor  # [requests, blocks]
    max_query_len: int  # an upper bound
    # If not, a token also sees the later ones. A window then reaches as far ahead as back, and
    # MLA's holds the sequence's last keys for every token. So it is in vLLM's kernels.
    causal: bool = True


@dataclass(frozen=True)
class CachedLayer:
    """One layer's cache, and how it scores keys.

    With no `values` the layer is MLA: each key is a latent, which is also the value, followed by a
    rotary part.
    """

    keys: torch.Tensor  # [blocks, block size, KV heads, size], the last axis contiguous
    values: torch.Tensor | None  # with the strides of `keys`
    scale: float
    window: int = 0  # keys that a token sees, itself included; 0 for all
    soft_cap: float = 0.0
    sinks: torch.Tensor | None = None  # [heads]
    key_scale: torch.Tensor | None = None  # scalars that undo an fp8 cache's quantisation
    value_scale: torch.Tensor | None = None
