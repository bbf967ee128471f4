"""Proposes what followed a request's last tokens before, where that beats the draft's guess.

It runs outside any graph, and never waits for the device. It chooses before it has seen the
draft's tokens: a choice that depended on a sampled token would skew the target's distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import Search, match_of
from vllm_accel.runtime.lookup.history import History
from vllm_accel.runtime.lookup.hit_rates import UNKNOWN, HitRates
from vllm_accel.runtime.seeds import is_seeded

# A request with a seed copies after any match of this length.
SEEDED_MATCH = 2
# As a logit, it leaves no probability. Older releases' rejection kernels take no -inf.
_IMPOSSIBLE = -3e4


@dataclass(frozen=True)
class Copies:
    """One step's copied tokens. A draft's distributions are edited in place, to spare memory."""

    rows: Tensor
    chosen: Tensor
    """[requests, 1]: whether the request's copy is proposed."""
    tokens: Tensor
    """[requests, draft length], with zeros where it has no match."""
    sizes: Tensor
    """[requests]: the length of its match, or 0."""

    def over(self, drafted: Tensor) -> Tensor:
        return torch.where(self.chosen, self.tokens[:, : drafted.shape[1]].to(drafted), drafted)

    def write_probabilities(self, probabilities: Tensor) -> None:
        """Give each copy probability 1 in the draft's [requests, draft length, vocabulary]."""
        probabilities.masked_fill_(self.chosen[..., None], 0)
        self._set(probabilities, torch.arange(len(self.rows), device=self.rows.device), 1)

    def write_logits(self, cache: Tensor) -> None:
        """Give each copy probability 1 in the draft's lasting [rows, draft length, vocabulary]."""
        shift = self.chosen[..., None].to(cache.dtype) * _IMPOSSIBLE
        cache.index_add_(0, self.rows, shift.expand(-1, *cache.shape[1:]))
        self._set(cache, self.rows, 0)

    def withdraw_logits(self, cache: Tensor) -> None:
        """Take the copies out again. DFlash2 clears only the logits that it wrote itself."""
        self._set(cache, self.rows, _IMPOSSIBLE)

    def _set(self, scores: Tensor, rows: Tensor, value: float) -> None:
        steps = torch.arange(scores.shape[1], device=rows.device)
        cells = rows[:, None], steps, self.tokens[:, : len(steps)]
        scores[cells] = scores[cells].masked_fill(self.chosen, value)


class Lookup:
    """In each step, call `count` once the history has the new tokens, then `find`, then `learn`."""

    def __init__(self, search: Search, history: History, length: int, vocabulary: int) -> None:
        self._search, self.history, self._vocabulary = search, history, vocabulary
        self.length, self.hit_rates = length, HitRates(history, length)
        rows, device = len(history.lengths), history.lengths.device
        self._steps = torch.arange(length, dtype=torch.int32, device=device)
        self._chosen = torch.zeros(rows, 1, dtype=torch.bool, device=device)
        self._seeded = torch.zeros_like(self._chosen)
        self._tokens = torch.zeros(rows, length, dtype=torch.int64, device=device)
        self._sizes = torch.zeros(rows, dtype=torch.int64, device=device)
        self._totals = torch.zeros(2, 4, dtype=torch.int64, device=device)
        self._host_totals = torch.zeros(2, 4, dtype=torch.int64, pin_memory=device.type != "cpu")

    def admit(self, row: int, tokens: Sequence[int], sampling: Any = None) -> None:
        """Give a row to a new request, which has those SamplingParams."""
        self._seeded[row : row + 1].fill_(is_seeded(sampling))
        self.history.admit(row, tokens)
        self.hit_rates.forget(row)

    def count(self, rows: Tensor, proposed: Tensor, accepted: Tensor) -> Copies:
        """Count the step that was just verified, and return its copies."""
        copied = self._chosen[rows]
        self._chosen.index_fill_(0, rows, False)  # The next step may propose nothing.
        by_source = torch.stack([~copied[:, 0], copied[:, 0]]) & (proposed > 0)
        figures = torch.stack([proposed.clamp(max=1), proposed, accepted.clamp(max=1), accepted])
        self._totals += (by_source[:, None] * figures).sum(dim=2)
        self._host_totals.copy_(self._totals, non_blocking=True)
        self.hit_rates.score(rows)
        return Copies(rows, copied, self._tokens[rows], self._sizes[rows])

    def find(self, rows: Tensor, length: int, distributions: Tensor | None = None) -> Copies:
        """Find the rows' copies, and choose those that should have more of `length` tokens right.

        A copy has only tokens that the draft's distributions have room for.
        """
        texts, lengths = self.history.tokens, self.history.lengths[rows]
        vocabulary = self._vocabulary
        if distributions is not None:
            vocabulary = min(vocabulary, distributions.shape[2])
        size, distance = match_of(self._search(texts, rows, lengths, self.history.longest)[:, None])
        # A copy that reaches the text's end goes on by repeating itself.
        places = lengths[:, None] - distance + self._steps % distance
        tokens = texts[rows[:, None], places % texts.shape[1]].long()
        # A prompt may hold placeholders, for an image or for a token that is still on its way.
        valid = ((tokens >= 0) & (tokens < vocabulary)).all(dim=1, keepdim=True) & (size > 0)
        sizes = (size * valid).long()
        likelier = self.hit_rates.favour_a_copy[length - 1][sizes]
        chosen = torch.where(self._seeded[rows], sizes >= SEEDED_MATCH, likelier)
        copies = Copies(rows, chosen & valid, tokens * valid, sizes[:, 0])
        self._chosen[rows], self._tokens[rows] = copies.chosen, copies.tokens
        self._sizes[rows] = copies.sizes
        return copies

    def learn(self, copies: Copies, drafted: Tensor, sampled: Tensor, only_proposed: bool) -> None:
        """Keep both guesses for scoring, for the requests that have `sampled` past their prompt.

        Set `only_proposed` if the draft was skipped, or drew its tokens. A drawn token is accepted
        more often than it equals one that the target has drawn without it.
        """
        if not self.hit_rates.is_learning:
            return
        if only_proposed:
            drafted = drafted.masked_fill(copies.chosen, UNKNOWN)
        copied = copies.tokens[:, : drafted.shape[1]]
        self.hit_rates.expect(copies.rows, copies.sizes * (sampled > 0), drafted, copied)

    def write_confidences(self, copies: Copies, confidences: Tensor) -> None:
        """Give each copied token its chance of being accepted if the one before it is."""
        survival = self.hit_rates.rates()[1][copies.sizes]
        before = torch.nn.functional.pad(survival[:, :-1], (1, 0), value=1)
        own = confidences[: len(survival)]
        own.copy_(torch.where(copies.chosen, (survival / before).clamp(max=1), own))

    def totals(self) -> list[list[int]]:
        """Return proposals, their tokens, accepted first tokens and accepted tokens.

        The draft's come first, then the copies'. They may be a step behind.
        """
        return self._host_totals.tolist()
