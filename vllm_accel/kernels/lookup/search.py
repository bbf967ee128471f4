"""The search in torch's operators, which every device has. Nothing here reads from the device.

A request's history is a row of tokens, which wraps around once it is full. Its best match is the
longest, and among those the nearest. Both make one score, so that a maximum finds it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

REACH = 1 << 17
"""Tokens back from a request's end. It bounds the cost."""
LONGEST_MATCH = 8
# Tokens compared at once. This memory is taken after vLLM has sized its cache.
_AT_ONCE = 1 << 21

Search = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def search(history: Tensor, rows: Tensor, lengths: Tensor, longest: int) -> Tensor:
    """Return each request's score. `longest` is the host's upper bound on `lengths`."""
    reach = reach_of(history, longest)
    back = torch.arange(reach + LONGEST_MATCH, dtype=torch.int32, device=history.device)
    group = max(_AT_ONCE // reach, 1)
    parts = zip(rows.split(group), lengths.split(group), strict=True)
    return torch.cat([_search(history, *part, back, reach) for part in parts])


def reach_of(history: Tensor, longest: int) -> int:
    return max(min(longest, history.shape[1], REACH), 2)


def match_of(score: Tensor) -> tuple[Tensor, Tensor]:
    """Return the match's length, and how far back it ends."""
    return score // REACH, (REACH - 1 - score % REACH).clamp(min=1)


def _search(history: Tensor, rows: Tensor, lengths: Tensor, back: Tensor, reach: int) -> Tensor:
    places = lengths[:, None] - 1 - back
    tokens = history[rows[:, None], places % history.shape[1]]
    # Numbers that equal no token, nor each other.
    tokens = torch.where((places >= 0) & (back < reach), tokens, -2 - back)
    same = tokens[:, 1:reach] == tokens[:, :1]
    matched = same.to(torch.int32)
    for step in range(1, LONGEST_MATCH):
        same &= tokens[:, 1 + step : reach + step] == tokens[:, step : step + 1]
        matched += same
    return ((matched + 1) * REACH - 1 - back[1:reach]).amax(dim=1)
