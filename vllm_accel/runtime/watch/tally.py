"""Fading counts of one engine's drafts, in constant memory."""

import math
from collections.abc import Sequence

REQUEST_STEPS_BETWEEN_VERDICTS = 256
# One odd request, in a language that the draft has not learnt, must not condemn it.
ENOUGH_REQUESTS = 4
ENOUGH_DRAFTS, ENOUGH_ALONE, ENOUGH_OWN_DRAFTS = 256, 2048, 128
# The weight that old counts keep after each 256 drafts: a memory of about 2,500 drafts.
KEPT = 0.9
# More than the usual two, because the drafts of one request are far from independent.
STANDARD_ERRORS = 4


class Tally:
    def __init__(self, longest_draft: int) -> None:
        self._own_drafts = self._own_first_accepted = 0.0
        self._accepted = [0.0] * longest_draft  # by position
        self._drafts = self._draft_tokens = self._batch_sizes = 0.0
        self._finished = self._all_drafts = self._all_request_steps = self._latest_batch = 0
        # Since the last verdict.
        self._fresh_steps = self._fresh_request_steps = self._fresh_drafts = 0

    def step(self, requests: int, finished: int) -> None:
        """Count a step, whether or not it verifies any draft."""
        self._fresh_steps += requests > 0
        self._fresh_request_steps += requests
        self._all_request_steps += requests
        self._finished += finished

    def add(self, requests: int, drafts: int, draft_tokens: int, accepted: Sequence[int]) -> None:
        """Count that step's drafts."""
        self._drafts += drafts
        self._draft_tokens += draft_tokens
        self._batch_sizes += drafts * requests  # as each draft sees it
        self._latest_batch = requests
        self._accepted = [old + new for old, new in zip(self._accepted, accepted, strict=False)]
        self._all_drafts += drafts
        self._fresh_drafts += drafts

    def add_own(self, drafts: int, first_accepted: int) -> None:
        """Count the proposals that were the draft's, since lookup's copies hide a collapse."""
        self._own_drafts += drafts
        self._own_first_accepted += first_accepted

    @property
    def has_enough_drafts(self) -> bool:
        varied = self._finished >= ENOUGH_REQUESTS
        return self._all_drafts >= (ENOUGH_DRAFTS if varied else ENOUGH_ALONE)

    @property
    def verdict_is_due(self) -> bool:
        """Go by steps, so that a verdict follows the load even while next to nothing is drafted."""
        if self._fresh_request_steps < REQUEST_STEPS_BETWEEN_VERDICTS or not self._drafts:
            return False
        return self.has_enough_drafts or self._all_request_steps >= ENOUGH_ALONE

    @property
    def seldom_drafts(self) -> bool:
        return self._fresh_drafts < self._fresh_request_steps / 10

    @property
    def serves_one_request(self) -> bool:
        return round(self._fresh_request_steps / self._fresh_steps) == 1

    @property
    def first_token_rate(self) -> float:
        if self._own_drafts >= ENOUGH_OWN_DRAFTS:
            return self._own_first_accepted / self._own_drafts
        return self._accepted[0] / self._drafts

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self._accepted) / self._drafts

    @property
    def acceptance_length_at_best(self) -> float:
        """Allow for chance, so that a draft that just breaks even is not blamed."""
        squares = sum((2 * place + 1) * count for place, count in enumerate(self._accepted))
        variance = squares / self._drafts - (self.acceptance_length - 1) ** 2
        return self.acceptance_length + STANDARD_ERRORS * math.sqrt(max(variance, 0) / self._drafts)

    @property
    def draft_length(self) -> float:
        return self._draft_tokens / self._drafts

    @property
    def load(self) -> int:
        """Return the requests in a step. A rise counts at once, and a fall once it has lasted."""
        return max(round(self._batch_sizes / self._drafts), self._latest_batch)

    def fade(self) -> None:
        """Make room for new counts. Call it after each verdict."""
        kept = KEPT ** min(self._fresh_drafts / ENOUGH_DRAFTS, 1)
        self._fresh_steps = self._fresh_request_steps = self._fresh_drafts = 0
        self._drafts *= kept
        self._draft_tokens *= kept
        self._batch_sizes *= kept
        self._own_drafts *= kept
        self._own_first_accepted *= kept
        self._accepted = [count * kept for count in self._accepted]
