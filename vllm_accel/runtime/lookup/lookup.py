"""Proposes what followed a request's last tokens before, in place of the draft's guess.

It runs after the draft, outside any graph, and never waits for the device. Its inputs are tokens,
which all tensor-parallel ranks share, so they agree.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_accel.kernels.lookup.search import Search, match_of

SHORTEST_MATCH = 2
# As a logit, it leaves no probability at any temperature. The sampler's kernels take no -inf.
_IMPOSSIBLE = -3e4


@dataclass(frozen=True)
class Copies:
    found: Tensor
    """[requests, 1]: whether there is one."""
    tokens: Tensor
    """[requests, draft length]."""

    def over(self, drafted: Tensor) -> Tensor:
        return torch.where(self.found, self.tokens[:, : drafted.shape[1]].to(drafted), drafted)

    def as_certain(self, scores: Tensor, are_logits: bool) -> Tensor:
        """The draft's [requests, draft length, vocabulary], with probability 1 for each copy."""
        certain, others = (0.0, _IMPOSSIBLE) if are_logits else (1.0, 0.0)
        tokens = torch.where(self.found, self.tokens, 0).long()[:, : scores.shape[1], None]
        copied = torch.full_like(scores, others).scatter_(2, tokens, certain)
        return torch.where(self.found[..., None], copied, scores)


class Lookup:
    def __init__(
        self, search: Search, rows: int, length: int, vocabulary: int, device: torch.device
    ) -> None:
        self._search, self._vocabulary = search, vocabulary
        self._steps = torch.arange(length, dtype=torch.int32, device=device)
        self._was_copied = torch.zeros(rows, dtype=torch.bool, device=device)
        self._counts = torch.zeros(2, 4, dtype=torch.int64, device=device)
        self._on_the_host = torch.zeros(2, 4, dtype=torch.int64, pin_memory=device.type != "cpu")

    def find(self, history: Tensor, rows: Tensor, lengths: Tensor, longest: int) -> Copies:
        matched, distance = match_of(self._search(history, rows, lengths, longest)[:, None])
        # A copy that reaches the text's end goes on by repeating itself.
        places = lengths[:, None] - distance + self._steps % distance
        tokens = history[rows[:, None], places % history.shape[1]]
        # A prompt may hold placeholders, for an image or for a token that is still on its way.
        real = ((tokens >= 0) & (tokens < self._vocabulary)).all(dim=1, keepdim=True)
        found = (matched >= SHORTEST_MATCH) & real
        self._was_copied[rows] = found[:, 0]
        return Copies(found, tokens)

    def count(self, rows: Tensor, proposed: Tensor, accepted: Tensor) -> None:
        """Of the step that was just verified, before the next `find`."""
        copied = self._was_copied[rows]
        by_source = torch.stack([~copied, copied]) & (proposed > 0)
        figures = torch.stack([proposed.clamp(max=1), proposed, accepted.clamp(max=1), accepted])
        self._counts += (by_source[:, None] * figures).sum(dim=2)
        self._on_the_host.copy_(self._counts, non_blocking=True)

    @torch.inference_mode()
    def reset_counts(self) -> None:
        self._on_the_host.copy_(self._counts.zero_())

    def totals(self) -> list[list[int]]:
        """For drafts, then copies: proposals, their tokens, accepted first tokens, accepted tokens.

        They may be a step behind.
        """
        return self._on_the_host.tolist()
