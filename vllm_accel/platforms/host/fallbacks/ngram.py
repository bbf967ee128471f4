"""Finds the most recent earlier place where a request's last tokens stood."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vllm_accel.platforms.host.fallbacks.registry import Array, replaces

_SPECULATOR = "worker.gpu.spec_decode.ngram.speculator"


@replaces(f"{_SPECULATOR}._ngram_scan_kernel", ignoring=["L", "BLOCK_L"])
def find_ngram(
    grid: tuple[int, int],
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    num_sampled: Array,
    scratch: Array,
    MIN_N: int,
    MAX_N: int,
) -> None:
    """Leaves where the longest match ends, or 0, for `continue_ngram`."""
    for request, row in enumerate(idx_mapping[: grid[0]]):
        tokens, scratch[request, 0] = token_ids[row, : total_len[row]], 0
        longest = min(MAX_N, len(tokens) - 1) if num_sampled[request] else 0
        for size in range(longest, MIN_N - 1, -1):
            matches = (sliding_window_view(tokens[:-1], size) == tokens[-size:]).all(axis=1)
            if matches.any():
                scratch[request, 0] = np.flatnonzero(matches)[-1] + size
                break


@replaces(f"{_SPECULATOR}._ngram_finalize_kernel", ignoring=["num_sampled", "L", "N_BLOCKS"])
def continue_ngram(
    grid: tuple[int],
    token_ids: Array,
    idx_mapping: Array,
    total_len: Array,
    last_sampled: Array,
    scratch: Array,
    drafts: Array,
    K: int,
) -> None:
    """Places that the match cannot fill repeat the last token."""
    for request, row in enumerate(idx_mapping[: grid[0]]):
        drafts[request] = last_sampled[row]
        if end := scratch[request, 0]:
            following = token_ids[row, end : total_len[row]][:K]
            drafts[request, : len(following)] = following
