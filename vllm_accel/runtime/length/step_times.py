"""What a step costs at each draft length, under one load.

Only one length can be timed at once, while the machine's pace and the contexts drift. So a Kalman
filter follows the logarithms of all the times together. Drift moves them all alike, and leaves what
is known of their ratios. It also follows the cost of a prompt token, since under heavy load every
step carries a prefill chunk.
"""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# A step's time is first taken to grow as the square root of its tokens: half way between a device
# that waits for memory and one that is short of arithmetic.
FIRST_SLOPE = 0.5
# Reading the weights is first taken to cost as much as computing this many tokens.
TOKENS_LIKE_THE_WEIGHTS = 100
# Standard deviations of logarithms.
FIRST_DOUBT, DOUBT_A_DOUBLING = 0.3, 0.15
PACE_DRIFT, RATIO_DRIFT = 0.015, 0.002
NOISE, PREFILL_NOISE = 0.05, 0.15
# A time that is off by more standard deviations is its length's own, as where the graphs end.
# It may also have been a stall, so it is measured again, and only then overturns a settled time.
SURPRISE = 3
# A length is due again after this many measurements, times the share of a step that it loses. So
# trying it costs about 0.4% of the time, whatever its price.
WAIT, SHORTEST_WAIT = 400, 12
PROMPT = -1
"""The state's entry for one prompt token. Those before it are for the lengths."""


class Timing(NamedTuple):
    seconds: float
    requests: int
    prompt_tokens: int


class StepTimes:
    def __init__(self, lengths: Sequence[int]) -> None:
        width = np.log1p([*lengths, 0])
        self._logs: Array = FIRST_SLOPE * width
        # Near lengths cost much the same, and a steep rise between two suggests one everywhere.
        self._ratios = np.outer(width, width) + np.minimum.outer(width, width) / 2
        self._ratios[PROMPT, PROMPT] = 9
        self._covariance = FIRST_DOUBT**2 * self._ratios
        self._decode = np.array([1.0] * len(lengths) + [0.0])
        self._requests = self._step = self._measurements = 0
        self._due = [float(SHORTEST_WAIT)] * len(lengths)
        self._settled: frozenset[int] = frozenset()

    def at_another_load(self, doublings: float) -> "StepTimes":
        """Return a first guess for a load that is this far away."""
        other, doubt = copy.copy(self), min(DOUBT_A_DOUBLING * doublings, FIRST_DOUBT)
        other._covariance = self._covariance + doubt**2 * self._ratios
        other._requests = other._measurements = 0
        other._due, other._settled = [SHORTEST_WAIT] * len(self._due), frozenset()
        return other

    def add(self, index: int, timings: Sequence[Timing], step: int) -> None:
        """Take in a few steps at the length of this index, but for the one that was most delayed.

        It may have stalled, or compiled a kernel.
        """
        if not self._requests:
            self._start_from(index, min(timings))
        else:
            drift = PACE_DRIFT**2 + RATIO_DRIFT**2 * self._ratios
            self._covariance = self._covariance + drift * (step - self._step)
        by_delay = sorted(timings, key=lambda t: t.seconds / sum(self._expected(index, t)))
        surprises = [self._correct(index, timing) for timing in by_delay[:-1]]
        self._settled = self._settled - {index} if any(surprises) else self._settled | {index}
        self._step, self._measurements = step, self._measurements + 1

    def postpone(self, index: int, loss: float) -> None:
        """Put off the next try of a length that has just taken this share longer than the best."""
        earlier = max(self._due[index], self._measurements) if loss else self._measurements
        wait = max(WAIT * loss, SHORTEST_WAIT) if index in self._settled else 0
        self._due[index] = earlier + wait

    def is_overdue(self, index: int) -> bool:
        """Tell whether this length's time has been inferred from the others' for too long."""
        return index in range(len(self._due)) and self._measurements >= self._due[index]

    def logs(self) -> list[float]:
        """Return the logarithm of each length's time."""
        return self._logs[:PROMPT].tolist()

    def doubts(self, index: int) -> list[float]:
        """Return the standard deviation of each length's logarithm against this one's."""
        own = self._covariance.diagonal()
        return np.sqrt(abs(own + own[index] - 2 * self._covariance[index]))[:PROMPT].tolist()

    def _start_from(self, index: int, timing: Timing) -> None:
        """Scale the times to the first under this load, which says nothing of their ratios."""
        if not self._step:
            self._logs[PROMPT] = -math.log(TOKENS_LIKE_THE_WEIGHTS + timing.requests)
            self._logs += math.log(timing.seconds / sum(self._expected(index, timing)))
        decode, prefill = self._expected(index, timing)
        left = max(timing.seconds - prefill, timing.seconds / 10)
        self._logs = self._logs + self._decode * math.log(left / decode)
        self._covariance = self._covariance + np.outer(self._decode, self._decode)
        self._requests = timing.requests

    def _expected(self, index: int, timing: Timing) -> tuple[float, float]:
        return math.exp(self._logs[index]), math.exp(self._logs[PROMPT]) * timing.prompt_tokens

    def _correct(self, index: int, timing: Timing) -> bool:
        """Take in one step, and tell whether it was a surprise."""
        decode, prefill = self._expected(index, timing)
        shares, seconds = np.zeros_like(self._logs), decode + prefill
        shares[index], shares[PROMPT] = decode / seconds, prefill / seconds
        covariance = self._covariance + math.log(timing.requests / self._requests) ** 2 / 4
        error = math.log(timing.seconds / seconds)
        noise = NOISE**2 + (PREFILL_NOISE * prefill / seconds) ** 2
        if surprise := error**2 > SURPRISE**2 * (shares @ covariance @ shares + noise):
            if index in self._settled:
                return True
            covariance[index, index] += error**2
        shared = covariance @ shares
        gain = shared / (shared @ shares + noise)
        self._logs = self._logs + gain * error
        self._covariance = covariance - np.outer(gain, shared)
        self._requests = timing.requests
        return bool(surprise)
