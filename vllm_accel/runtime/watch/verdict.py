"""Judges a draft by vLLM's counts of accepted tokens, in constant memory."""

import math
from collections.abc import Sequence
from enum import Enum

from vllm_accel.methods import EAGLE3, Method
from vllm_accel.plan.tuned_results import Measured
from vllm_accel.runtime.watch.estimate import Estimate

DRAFTS_BETWEEN_VERDICTS = 256
# One odd request, in a language that the draft has not learnt, must not condemn it.
ENOUGH_REQUESTS = 4
ENOUGH_DRAFTS_ALONE = 2048
ENOUGH_OWN_DRAFTS = 128
# The weight that old counts keep at each verdict: a memory of about 2,500 drafts.
KEPT = 0.9
# More than the usual two, because the drafts of one request are far from independent.
STANDARD_ERRORS = 4


class Verdict(Enum):
    UNKNOWN = "unknown"
    HEALTHY = "healthy"
    UNDER_BREAK_EVEN = "under_break_even"
    COLLAPSED = "collapsed"


class Tally:
    """Fading counts of one engine's drafts."""

    def __init__(
        self,
        draft_length: int,
        measured: Measured | None = None,
        method: Method = EAGLE3,
        estimate: Estimate | None = None,
    ) -> None:
        self._measured, self._method, self._estimate = measured, method, estimate
        self.basis = "measured" if measured else "estimated"
        self._own_drafts = self._own_first_accepted = 0.0
        self._accepted = [0.0] * draft_length  # by position
        self._drafts = self._draft_tokens = self._batch_sizes = 0.0
        self._requests = self._fresh_drafts = 0

    def finish(self, requests: int) -> None:
        self._requests += requests

    def add(self, drafts: int, draft_tokens: int, accepted: Sequence[int]) -> None:
        """Count one step."""
        self._drafts += drafts
        self._draft_tokens += draft_tokens
        self._batch_sizes += drafts * drafts  # as each draft sees it
        self._accepted = [old + new for old, new in zip(self._accepted, accepted, strict=False)]
        self._fresh_drafts += drafts

    def add_own(self, drafts: int, first_accepted: int) -> None:
        """Count the proposals that were the draft's, since lookup's copies hide a collapse."""
        self._own_drafts += drafts
        self._own_first_accepted += first_accepted

    def verdict(self) -> Verdict | None:
        """Return a new verdict if one is due."""
        varied = self._requests >= ENOUGH_REQUESTS
        if self._fresh_drafts < (DRAFTS_BETWEEN_VERDICTS if varied else ENOUGH_DRAFTS_ALONE):
            return None
        verdict = self._judge()
        self._fade()
        return verdict

    @property
    def first_token_rate(self) -> float:
        if self._own_drafts >= ENOUGH_OWN_DRAFTS:
            return self._own_first_accepted / self._own_drafts
        return self._accepted[0] / self._drafts

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self._accepted) / self._drafts

    @property
    def break_even(self) -> float | None:
        """Return the break-even at the draft length and concurrency that the engine has had."""
        length = self._draft_tokens / self._drafts
        if self._measured is None:
            return self._estimate.break_even(length) if self._estimate else None
        winner = self._measured.nearest(length)
        measured = winner.break_even_at(self._batch_sizes / self._drafts)
        if length >= winner.draft_length:
            return measured  # A longer draft costs at least as much.
        return 1 + (measured - 1) * length / winner.draft_length

    def _judge(self) -> Verdict:
        if self.first_token_rate < self._method.collapsed_below:
            return Verdict.COLLAPSED
        at_best = self.acceptance_length + STANDARD_ERRORS * self._standard_error()
        return Verdict.UNDER_BREAK_EVEN if at_best < (self.break_even or 0) else Verdict.HEALTHY

    def _standard_error(self) -> float:
        squares = sum((2 * place + 1) * count for place, count in enumerate(self._accepted))
        variance = squares / self._drafts - (self.acceptance_length - 1) ** 2
        return math.sqrt(max(variance, 0) / self._drafts)

    def _fade(self) -> None:
        self._fresh_drafts = 0
        self._drafts *= KEPT
        self._draft_tokens *= KEPT
        self._batch_sizes *= KEPT
        self._own_drafts *= KEPT
        self._own_first_accepted *= KEPT
        self._accepted = [count * KEPT for count in self._accepted]
