"""Chooses tokens, and computes their log probabilities.

A request's seed and a token's position fix its one random number, so a seeded request gives the
same tokens in any batch, with a greedy draft or none. A GPU would give other tokens.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
import torch

from vllm_accel.kernels.host import ops
from vllm_accel.platforms.host.fallbacks.inputs import spans
from vllm_accel.platforms.host.fallbacks.registry import Array, replaces

# The streams of random numbers beside the target's. Each is also keyed by the step of the draft,
# since block verification may come to one position twice.
_DRAFTING, _VERIFYING = 1, 2


def _uniform(seed: int, position: int, *stream: int) -> float:
    return np.random.default_rng([seed % 2**64, position, *stream]).random()


def _draw(weights: torch.Tensor, uniform: float) -> int:
    cumulative = weights.cumsum(-1, dtype=torch.float64).numpy()
    return min(int(cumulative.searchsorted(uniform * cumulative[-1], "right")), len(weights) - 1)


def _probabilities(logits: torch.Tensor, temperature: float = 1) -> torch.Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).softmax(-1, torch.float32)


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
    logits_cache: torch.Tensor | None,
    logits_cache_col: Array | None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Choose a token from each row. A probabilistic draft's logits are kept for `verify`."""
    logits = logits if bias is None else logits + bias
    tokens = ops.argmax(logits).numpy()
    steps = np.broadcast_to(0 if logits_cache_col is None else logits_cache_col, len(tokens))
    for at, row in enumerate(expanded_idx_mapping[: len(tokens)].tolist()):
        if row < 0:  # padding
            continue
        if logits_cache is not None:
            logits_cache[row, steps.item(at), : logits.shape[1]] = logits[at]
        if divisor := temperature.item(row):
            stream = (_DRAFTING, steps.item(at)) if is_drafting else ()
            weights = _probabilities(logits[at], divisor if apply_temperature else 1)
            tokens[at] = _draw(weights, _uniform(seed.item(row), pos.item(at), *stream))
    return torch.from_numpy(tokens)


@replaces(
    "worker.gpu.spec_decode.rejection_sampler_utils.rejection_sample",
    ignoring=[
        "expanded_idx_mapping",
        "expanded_local_pos",
        "use_fp64",
        "fly_entropy_threshold",
        "fly_entropy_top_k",
        "skip_masked_vocab_blocks",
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
    use_block_verification: bool,
    draft_temperature: Array | None = None,
) -> Any:
    """Give each request its accepted draft tokens, and one more from the target."""
    if draft_logits_cache is not None and draft_logits_cache.row_mapping is not None:
        return NotImplemented
    sampled = np.zeros((len(idx_mapping), num_speculative_steps + 1), np.int64)
    counts = np.zeros(len(idx_mapping), np.int32)
    best = ops.argmax(target_logits).tolist()
    for request, row, start, end in spans(idx_mapping, cu_num_logits):
        drafts = list(takewhile(lambda token: token >= 0, draft_sampled[start + 1 : end].tolist()))
        logits = target_logits[start : start + len(drafts) + 1]
        uniform = partial(_uniform, seed.item(row))
        if not temperature.item(row):
            tokens = _while_guessed(best[start:end], drafts)
        elif draft_logits_cache is None:
            places = zip(logits, pos[start:end].tolist(), strict=False)
            drawn = (_draw(_probabilities(scores), uniform(at)) for scores, at in places)
            tokens = _while_guessed(drawn, drafts)
        else:
            divisor = (temperature if draft_temperature is None else draft_temperature).item(row)
            draft = _probabilities(draft_logits_cache.values[row, : len(drafts)], divisor)
            chances = [uniform(pos.item(start + n), _VERIFYING, n) for n in range(len(drafts))]
            accept = _accept_as_a_block if use_block_verification else _accept_one_by_one
            count, rest = accept(_Proposal(drafts, _probabilities(logits), draft), chances)
            tokens = [*drafts[:count], _draw(rest, uniform(pos.item(start + count)))]
        sampled[request, : len(tokens)], counts[request] = tokens, len(tokens)
    return torch.from_numpy(sampled), torch.from_numpy(counts)


def _while_guessed(chosen: Iterable[int], drafts: list[int]) -> list[int]:
    """Take the target's tokens, up to the first that the draft did not guess.

    For a greedy draft this is rejection sampling: a guess survives with the target's probability
    of it. No lossless rule accepts more, so it stands for block verification too.
    """
    tokens = []
    for token, guess in zip(chosen, [*drafts, None], strict=False):
        tokens.append(token)
        if token != guess:
            break
    return tokens


@dataclass(frozen=True)
class _Proposal:
    """A probabilistic draft's tokens, with both models' distributions before each."""

    tokens: list[int]
    target: torch.Tensor
    """It has one more row, for what follows the last token."""
    draft: torch.Tensor

    def ratios(self) -> list[float]:
        places = range(len(self.tokens)), self.tokens
        return (self.target[places] / self.draft[places]).tolist()

    def residual(self, step: int, weight: float = 1) -> torch.Tensor:
        """Return by how much the weighted target exceeds the draft, which may know fewer tokens."""
        rest = weight * self.target[step]
        if step < len(self.tokens):
            rest[: self.draft.shape[1]] -= self.draft[step]
        return rest.clamp_(min=0)


def _accept_one_by_one(proposal: _Proposal, chances: list[float]) -> tuple[int, torch.Tensor]:
    """Return the count of accepted tokens, and the next one's weights (arXiv:2211.17192)."""
    accepted = (chance < ratio for chance, ratio in zip(chances, proposal.ratios(), strict=True))
    count = sum(takewhile(bool, accepted))
    return count, proposal.residual(count)


def _accept_as_a_block(proposal: _Proposal, chances: list[float]) -> tuple[int, torch.Tensor]:
    """Do the same for the longest prefix that passes as a whole (arXiv:2403.10444)."""
    weights = list(accumulate(proposal.ratios(), lambda a, b: min(a * b, 1), initial=1.0))
    for count in range(len(chances), 0, -1):
        rest = proposal.residual(count, weights[count])
        mass = rest.sum().item()
        if chances[count - 1] * (mass + 1 - weights[count]) < mass:
            return count, rest
    return 0, proposal.residual(0)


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
