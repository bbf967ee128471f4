"""How many tokens a draft of each length is expected to give."""

import math
from collections.abc import Mapping

MEMORY_STEPS = 96
# A large batch counts as this many drafts, so that it is forgotten as soon as a small one.
MOST_DRAFTS_A_STEP = 8
# A position that has not been seen lately is taken to be like the one before it.
FIRST_RATE, PRIOR_DRAFTS = 0.7, 2


class Acceptance:
    """Fading counts, for each position, of the drafts that reached it and that passed it."""

    def __init__(self, longest: int) -> None:
        self._reached = [0.0] * longest
        self._passed = [0.0] * longest

    def add(self, length: int, drafts: Mapping[int, int]) -> None:
        """Count a step at this length. `drafts` is by the number of tokens that were accepted."""
        left = sum(drafts.values())
        weight, kept = MOST_DRAFTS_A_STEP / max(left, MOST_DRAFTS_A_STEP), 1 - 1 / MEMORY_STEPS
        for position in range(len(self._reached)):
            reached = left if position < length else 0
            left = max(reached - drafts.get(position, 0), 0)
            self._reached[position] = self._reached[position] * kept + reached * weight
            self._passed[position] = self._passed[position] * kept + left * weight

    def tokens(self, hopeful_from: float = math.inf) -> list[float]:
        """Return the tokens that a step gives, by its length.

        From the position `hopeful_from` on, each rate is raised by its standard error.
        """
        tokens, survivors, rate = [1.0], 1.0, FIRST_RATE
        for position, reached in enumerate(self._reached):
            rate = (self._passed[position] + PRIOR_DRAFTS * rate) / (reached + PRIOR_DRAFTS)
            error = math.sqrt(rate * (1 - rate) / (reached + PRIOR_DRAFTS))
            survivors *= min(rate + error, 1) if position >= hopeful_from else rate
            tokens.append(tokens[-1] + survivors)
        return tokens
