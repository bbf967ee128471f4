"""Builds a step's inputs from the requests' state, and updates that state afterwards."""

from collections.abc import Iterator

import numpy as np
import torch

from vllm_accel.platforms.host.fallbacks.registry import Array, replaces


def spans(idx_mapping: Array, starts: Array) -> Iterator[tuple[int, int, int, int]]:
    """For each request: its place in the batch, its row of state, and where it starts and ends."""
    edges = starts[: len(idx_mapping) + 1].tolist()
    return zip(range(len(idx_mapping)), idx_mapping.tolist(), edges, edges[1:], strict=False)


@replaces("worker.gpu.input_batch.prepare_prefill_inputs")
def copy_prompt_tokens(
    input_ids: Array,
    next_prefill_tokens: Array,
    idx_mapping: Array,
    query_start_loc: Array,
    all_token_ids: Array,
    prefill_len: Array,
    num_computed_tokens: Array,
) -> None:
    for _, row, start, end in spans(idx_mapping, query_start_loc):
        done, prompt_end = num_computed_tokens[row], prefill_len[row]
        if done < prompt_end:
            stop = done + end - start
            input_ids[start:end] = all_token_ids[row, done:stop]
            ahead = all_token_ids[row, stop:prompt_end][: len(next_prefill_tokens)]
            next_prefill_tokens[:, row] = 0
            next_prefill_tokens[: len(ahead), row] = ahead


@replaces("worker.gpu.input_batch.prepare_pos_seq_lens")
def number_positions(
    idx_mapping: Array,
    query_start_loc: Array,
    num_computed_tokens: Array,
    pos: Array,
    seq_lens: Array,
) -> None:
    seq_lens[len(idx_mapping) :] = 0
    for request, row, start, end in spans(idx_mapping, query_start_loc):
        done = num_computed_tokens.item(row)
        seq_lens[request] = done + end - start
        pos[start:end] = range(done, done + end - start)


@replaces("worker.gpu.input_batch.combine_sampled_and_draft_tokens")
def copy_generated_tokens(
    input_ids: Array,
    idx_mapping: Array,
    last_sampled_tokens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    prefill_len: Array,
    draft_tokens: Array,
    cu_num_logits: Array,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> torch.Tensor:
    logits_indices = np.empty(num_logits, np.int64)
    for request, row, first, last in spans(idx_mapping, cu_num_logits):
        count, end = last - first, query_start_loc.item(request + 1)
        logits_indices[first:last] = range(end - count, end)
        generated = seq_lens.item(request) - prefill_len.item(row)
        if generated <= 0:
            continue
        if num_new_sampled_tokens and generated >= count:
            input_ids[end - count] = last_sampled_tokens.item(row)
        if drafts := count - num_new_sampled_tokens:
            input_ids[end - drafts : end] = draft_tokens[row, :drafts]
    return torch.from_numpy(logits_indices)


@replaces("worker.gpu.input_batch.expand_idx_mapping", ignoring=["max_expand_len"])
def row_of_each_logit(
    idx_mapping: Array, total_num_logits: int, cu_num_logits: Array
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = np.empty(total_num_logits, idx_mapping.dtype)
    offsets = np.empty(total_num_logits, np.int32)
    for _, row, start, end in spans(idx_mapping, cu_num_logits):
        rows[start:end] = row
        offsets[start:end] = range(end - start)
    return torch.from_numpy(rows), torch.from_numpy(offsets)


@replaces("worker.gpu.input_batch.get_num_sampled_and_rejected")
def count_rejected(
    num_sampled: Array,
    seq_lens: Array,
    cu_num_logits: Array,
    idx_mapping: Array,
    prefill_len: Array,
    single_token: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    if single_token:
        num_sampled[:] = 1
    rejected = np.empty_like(num_sampled)
    for request, row, start, end in spans(idx_mapping, cu_num_logits):
        if seq_lens.item(request) < prefill_len.item(row):  # more of the prompt is to come
            num_sampled[request] = rejected[request] = 0
        else:
            rejected[request] = end - start - num_sampled.item(request)
    return torch.from_numpy(num_sampled), torch.from_numpy(rejected)


@replaces("worker.gpu.input_batch.post_update")
def append_sampled_tokens(
    idx_mapping: Array,
    num_computed_tokens: Array,
    last_sampled_tokens: Array,
    output_bin_counts: Array | None,
    sampled_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    query_start_loc: Array | None,
    all_token_ids: Array,
    total_len: Array,
    draft_tokens: Array | None,
    draft_tokens_out: Array | None,
) -> None:
    for request, row in enumerate(idx_mapping.tolist()):
        if row < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[row] = draft_tokens[request]
        if tokens := sampled_tokens[request, : num_sampled.item(request)].tolist():
            length = total_len.item(row)
            room = all_token_ids[row, length : length + len(tokens)]  # short at the length limit
            room[:] = tokens[: len(room)]
            total_len[row] = length + len(tokens)
            last_sampled_tokens[row] = tokens[-1]
        if output_bin_counts is not None:
            for token in tokens:
                output_bin_counts[row, token] += 1
        computed = -num_rejected.item(request)
        if query_start_loc is not None:
            computed += query_start_loc.item(request + 1) - query_start_loc.item(request)
        num_computed_tokens[row] += computed
