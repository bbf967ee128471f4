"""Chooses tokens, and computes their log probabilities.

A request's seed and a token's position fix its one random number, so a seeded request gives the
same tokens in any batch, with a draft or without. They are not the tokens that a GPU would give.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_accel.kernels.host import ops
from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array, replaces


def _chooser(
    logits: torch.Tensor, temperature: Array, seed: Array, pos: Array
) -> Callable[[int, int], int]:
    """Return a function from a row of the logits and its request's row of state to a token."""
    best = ops.argmax(logits).tolist()
    return lambda at, row: (
        _draw(logits[at], seed.item(row), pos.item(at)) if temperature.item(row) else best[at]
    )


def _draw(logits: torch.Tensor, seed: int, position: int) -> int:
    """Draw one token from one row of logits, which the temperature has already divided."""
    cumulative = logits.softmax(-1, torch.float32).cumsum(-1, dtype=torch.float64).numpy()
    uniform = np.random.default_rng([seed % 2**64, position]).random()
    return min(int(cumulative.searchsorted(uniform * cumulative[-1], "right")), len(logits) - 1)


@replaces("worker.gpu.sample.greedy_argmax.greedy_argmax")
def best_tokens(logits: torch.Tensor) -> torch.Tensor:
    return ops.argmax(logits)


@replaces("worker.gpu.sample.gumbel.gumbel_sample", ignoring=["use_fp64"])
def sample(
    logits: torch.Tensor,
    expanded_idx_mapping: Array,
    temperature: Array,
    seed: Array,
    pos: Array,
    apply_temperature: bool,
    is_drafting: bool,
) -> Any:
    if apply_temperature or is_drafting:
        return NotImplemented
    choose = _chooser(logits, temperature, seed, pos)
    tokens = [choose(at, row) for at, row in enumerate(expanded_idx_mapping.tolist())]
    return torch.from_numpy(np.array(tokens, np.int64))


@replaces(
    "worker.gpu.spec_decode.rejection_sampler_utils.rejection_sample",
    ignoring=[
        "expanded_idx_mapping",
        "expanded_local_pos",
        "use_fp64",
        "fly_entropy_threshold",
        "fly_entropy_top_k",
        "skip_masked_vocab_blocks",
        "draft_temperature",
    ],
)
def verify(
    target_logits: torch.Tensor,
    draft_logits_cache: Any,
    draft_sampled: Array,
    cu_num_logits: Array,
    pos: Array,
    idx_mapping: Array,
    temperature: Array,
    seed: Array,
    num_speculative_steps: int,
) -> Any:
    """Sample from the target, and go on for as long as the draft guessed the same.

    For a greedy draft this is rejection sampling: a guess survives with the target's probability
    of it, and otherwise the token comes from the rest of the target's distribution.
    """
    if draft_logits_cache is not None:
        return NotImplemented
    sampled = np.zeros((len(idx_mapping), num_speculative_steps + 1), np.int64)
    counts = np.zeros(len(idx_mapping), np.int32)
    choose = _chooser(target_logits, temperature, seed, pos)
    for request, row, start, end in spans(idx_mapping, cu_num_logits):
        for at in range(start, end):
            token = sampled[request, at - start] = choose(at, row)
            counts[request] = at - start + 1
            if at + 1 < end and token != draft_sampled.item(at + 1):
                break
    return torch.from_numpy(sampled), torch.from_numpy(counts)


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
