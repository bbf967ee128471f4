"""Proposes what followed a request's last tokens before, in place of the draft's guess.

It runs outside any graph, and never waits for the device. Its inputs are tokens, which all
tensor-parallel ranks share, so they agree.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import Search, match_of
from vllm_accel.runtime.lookup.history import History

SHORTEST_MATCH = 2
# As a logit, it leaves no probability. Older releases' rejection kernels take no -inf.
_IMPOSSIBLE = -3e4


@dataclass(frozen=True)
class Copies:
    """One step's copied tokens. A draft's distributions are edited in place, to spare memory."""

    rows: Tensor
    matched: Tensor
    """[requests, 1]: whether the request has a copy."""
    tokens: Tensor
    """[requests, draft length], with zeros where it has none."""

    def over(self, drafted: Tensor) -> Tensor:
        return torch.where(self.matched, self.tokens[:, : drafted.shape[1]].to(drafted), drafted)

    def write_probabilities(self, probabilities: Tensor) -> None:
        """Give each copy probability 1 in the draft's [requests, draft length, vocabulary]."""
        probabilities.masked_fill_(self.matched[..., None], 0)
        self._set(probabilities, torch.arange(len(self.rows), device=self.rows.device), 1)

    def write_logits(self, cache: Tensor) -> None:
        """Give each copy probability 1 in the draft's lasting [rows, draft length, vocabulary]."""
        shift = self.matched[..., None].to(cache.dtype) * _IMPOSSIBLE
        cache.index_add_(0, self.rows, shift.expand(-1, *cache.shape[1:]))
        self._set(cache, self.rows, 0)

    def withdraw_logits(self, cache: Tensor) -> None:
        """Take the copies out again. DFlash2 clears only the logits that it wrote itself."""
        self._set(cache, self.rows, _IMPOSSIBLE)

    def _set(self, scores: Tensor, rows: Tensor, value: float) -> None:
        steps = torch.arange(scores.shape[1], device=rows.device)
        cells = rows[:, None], steps, self.tokens[:, : len(steps)]
        scores[cells] = scores[cells].masked_fill(self.matched, value)


class Lookup:
    def __init__(self, search: Search, history: History, length: int, vocabulary: int) -> None:
        self._search, self.history, self._vocabulary = search, history, vocabulary
        rows, device = len(history.lengths), history.lengths.device
        self._steps = torch.arange(length, dtype=torch.int32, device=device)
        self._matched = torch.zeros(rows, 1, dtype=torch.bool, device=device)
        self._tokens = torch.zeros(rows, length, dtype=torch.int64, device=device)
        self._totals = torch.zeros(2, 4, dtype=torch.int64, device=device)
        self._host_totals = torch.zeros(2, 4, dtype=torch.int64, pin_memory=device.type != "cpu")

    def find(self, rows: Tensor, distributions: Tensor | None = None) -> Copies:
        """Find the rows' copies, with only tokens that the draft's distributions have room for."""
        texts, lengths = self.history.tokens, self.history.lengths[rows]
        vocabulary = self._vocabulary
        if distributions is not None:
            vocabulary = min(vocabulary, distributions.shape[2])
        size, distance = match_of(self._search(texts, rows, lengths, self.history.longest)[:, None])
        # A copy that reaches the text's end goes on by repeating itself.
        places = lengths[:, None] - distance + self._steps % distance
        tokens = texts[rows[:, None], places % texts.shape[1]].long()
        # A prompt may hold placeholders, for an image or for a token that is still on its way.
        valid = ((tokens >= 0) & (tokens < vocabulary)).all(dim=1, keepdim=True)
        matched = (size >= SHORTEST_MATCH) & valid
        copies = Copies(rows, matched, tokens * matched)
        self._matched[rows], self._tokens[rows] = matched, copies.tokens
        return copies

    def last_copies(self, rows: Tensor) -> Copies:
        return Copies(rows, self._matched[rows], self._tokens[rows])

    def count(self, rows: Tensor, proposed: Tensor, accepted: Tensor) -> None:
        """Count the step that was just verified. Call it before the next `find`."""
        copied = self._matched[rows, 0]
        by_source = torch.stack([~copied, copied]) & (proposed > 0)
        figures = torch.stack([proposed.clamp(max=1), proposed, accepted.clamp(max=1), accepted])
        self._totals += (by_source[:, None] * figures).sum(dim=2)
        self._host_totals.copy_(self._totals, non_blocking=True)

    def totals(self) -> list[list[int]]:
        """Return proposals, their tokens, accepted first tokens and accepted tokens.

        The draft's come first, then the copies'. They may be a step behind.
        """
        return self._host_totals.tolist()
