"""Computes the log probabilities that a request asked for."""

import numpy as np
import torch

from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array, replaces


@replaces("worker.gpu.sample.logprob.compute_token_logprobs")
def token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1, torch.float32).gather(-1, token_ids.long())


@replaces("worker.gpu.sample.logprob._ranks_kernel", ignoring=["vocab_size"])
def rank_tokens(grid: tuple[int], output: Array, logits: torch.Tensor, token_ids: Array) -> None:
    for index in range(grid[0]):
        scores = logits[index].float().numpy()
        output[index] = np.count_nonzero(scores >= scores[token_ids.item(index)])


@replaces("worker.gpu.sample.prompt_logprob.get_prompt_logprobs_token_ids")
def following_prompt_tokens(
    num_tokens: int,
    query_start_loc: Array,
    idx_mapping: Array,
    num_computed_tokens: Array,
    all_token_ids: Array,
) -> torch.Tensor:
    tokens = np.zeros(num_tokens, np.int64)
    for _, row, start, end in spans(idx_mapping, query_start_loc):
        following = all_token_ids[row, num_computed_tokens[row] + 1 :][: end - start]
        tokens[start : start + len(following)] = following
    return torch.from_numpy(tokens)


@replaces("worker.gpu.spec_decode.rejection_sampler._flatten_sampled_kernel")
def flatten_sampled(
    grid: tuple[int], flat_sampled: Array, sampled: Array, num_sampled: Array, cu_num_logits: Array
) -> None:
    for request in range(grid[0]):
        start, count = cu_num_logits[request], num_sampled[request]
        flat_sampled[start : start + count] = sampled[request, :count]
