"""Builds the inputs of a draft model's passes, and the ngram method's drafts."""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array, replaces

_SPECULATOR = "worker.gpu.spec_decode.target_dependent_ar.speculator"
_NGRAM = "worker.gpu.spec_decode.ngram.speculator"


@replaces(f"{_SPECULATOR}._prepare_prefill_inputs_kernel")
def begin_first_pass(
    grid: tuple[int],
    last_token_indices: Array,
    draft_current_step: Array,
    draft_input_ids: Array,
    draft_positions: Array,
    draft_query_start_loc: Array,
    draft_seq_lens: Array,
    target_input_ids: Array,
    target_positions: Array,
    idx_mapping: Array,
    last_sampled: Array,
    next_prefill_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array,
    seq_lens: Array,
    max_num_reqs: int,
) -> None:
    """Give the draft the target's accepted tokens, moved one place to the left."""
    (requests,) = grid
    for request, row, start, end in spans(idx_mapping[:requests], query_start_loc):
        last = end - num_rejected.item(request) - 1
        draft_input_ids[start:last] = target_input_ids[start + 1 : last + 1]
        following = last_sampled if num_sampled.item(request) else next_prefill_tokens
        draft_input_ids[last] = following.item(row)
        draft_positions[start : last + 1] = target_positions[start : last + 1]
        last_token_indices[request] = last
        draft_query_start_loc[request] = start
        draft_seq_lens[request] = seq_lens.item(request)
    draft_current_step.fill(0)
    draft_query_start_loc[requests : max_num_reqs + 1] = query_start_loc.item(requests)
    draft_seq_lens[requests:max_num_reqs] = last_token_indices[requests:max_num_reqs] = 0


@replaces(f"{_SPECULATOR}._prepare_decode_inputs_kernel")
def begin_second_pass(
    grid: tuple[int],
    draft_tokens: Array,
    target_seq_lens: Array,
    num_rejected: Array,
    input_ids: Array,
    positions: Array,
    sample_src_positions: Array,
    query_start_loc: Array,
    seq_lens: Array,
    max_model_len: int,
    max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    requests = grid[0] - 1
    query_start_loc[:requests] = np.arange(requests)
    query_start_loc[requests : max_num_reqs + 1] = requests
    seq_lens[requests:max_num_reqs] = 0
    for request in range(requests):
        input_ids[request] = draft_tokens.item(request)
        sample_src_positions[request] += 1
        seq_lens[request] = target_seq_lens.item(request) - num_rejected.item(request)
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions, seq_lens, request, max_model_len)


@replaces(f"{_SPECULATOR}._update_draft_inputs_kernel", ignoring=["hidden_size"])
def begin_next_pass(
    grid: tuple[int],
    output_draft_tokens: Array,
    next_input_hidden_states: torch.Tensor,
    input_ids: Array,
    positions: Array,
    sample_src_positions: Array,
    seq_lens: Array,
    draft_tokens: Array,
    current_draft_step: Any,
    hidden_states: torch.Tensor,
    max_model_len: Any,
    num_speculative_steps: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    (requests,), step = grid, current_draft_step.item()
    output_draft_tokens[:requests, step] = draft_tokens[:requests]
    if step >= num_speculative_steps - 1:
        return
    next_input_hidden_states[:requests] = hidden_states[:requests]
    limit = max_model_len.item()
    for request in range(requests):
        input_ids[request] = draft_tokens.item(request)
        sample_src_positions[request] += 1
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions, seq_lens, request, limit)


def _advance(positions: Array, lengths: Array, request: int, limit: int) -> None:
    positions[request] = min(positions.item(request) + 1, limit - 1)
    lengths[request] = min(lengths.item(request) + 1, limit)


@replaces("worker.gpu.spec_decode.rejection_sampler.gather_draft_sampled")
def tokens_to_verify(
    input_ids: Array,
    positions: Array,
    logits_indices: Array,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    prefill_len: Array,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, places = input_ids[logits_indices], positions[logits_indices]
    # Straight after a prompt there are no drafts yet, only padding.
    in_prompt = places - expanded_local_pos < prefill_len[expanded_idx_mapping]
    tokens[in_prompt & (expanded_local_pos > 0)] = -1
    return torch.from_numpy(tokens), torch.from_numpy(places)


@replaces(f"{_NGRAM}._ngram_scan_kernel", ignoring=["L", "BLOCK_L"])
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
    """Note where the latest longest match ends, or 0, for `continue_ngram`."""
    for request, row in enumerate(idx_mapping[: grid[0]]):
        tokens, scratch[request, 0] = token_ids[row, : total_len[row]], 0
        longest = min(MAX_N, len(tokens) - 1) if num_sampled[request] else 0
        for size in range(longest, MIN_N - 1, -1):
            matches = (sliding_window_view(tokens[:-1], size) == tokens[-size:]).all(axis=1)
            if matches.any():
                scratch[request, 0] = np.flatnonzero(matches)[-1] + size
                break


@replaces(f"{_NGRAM}._ngram_finalize_kernel", ignoring=["num_sampled", "L", "N_BLOCKS"])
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
    """Copy what follows the match, and fill the other places with the last token."""
    for request, row in enumerate(idx_mapping[: grid[0]]):
        drafts[request] = last_sampled[row]
        if end := scratch[request, 0]:
            following = token_ids[row, end : total_len[row]][:K]
            drafts[request, : len(following)] = following
