"""The same search as one Triton kernel, which reads only as far as each request's own length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_accel.kernels.lookup.search import LONGEST_MATCH, REACH, reach_of

_PLACES = 1024


def search(history: Tensor, rows: Tensor, lengths: Tensor, longest: int) -> Tensor:
    reach = reach_of(history, longest)
    scores = torch.zeros(len(rows), dtype=torch.int32, device=rows.device)
    grid = len(rows), triton.cdiv(reach, _PLACES)
    sizes = history.stride(0), history.shape[1], reach
    find_match[grid](history, rows, lengths, scores, *sizes, REACH, LONGEST_MATCH, _PLACES)
    return scores


@triton.jit(do_not_specialize=["reach"])
def find_match(
    history: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    scores: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    REACH: tl.constexpr,
    LONGEST_MATCH: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """Grid: (requests, distances in groups)."""
    request, nearest = tl.program_id(0), 1 + tl.program_id(1) * PLACES
    length = tl.load(lengths + request)
    known = tl.minimum(length, reach)
    if nearest < known:
        row = history + tl.load(rows + request).to(tl.int64) * row_stride
        distance = nearest + tl.arange(0, PLACES)
        same = distance < known
        matched = tl.zeros([PLACES], tl.int32)
        for step in tl.static_range(LONGEST_MATCH):
            same &= distance + step < known
            wanted = tl.load(row + tl.maximum(length - 1 - step, 0) % width)
            same &= tl.load(row + (length - 1 - step - distance) % width, same, 0) == wanted
            matched += same.to(tl.int32)
        tl.atomic_max(scores + request, tl.max((matched + 1) * REACH - 1 - distance))
