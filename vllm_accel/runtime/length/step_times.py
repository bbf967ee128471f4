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
FIRST_SLOPE, PROMPT_TOKENS_A_STEP = 0.5, 100
# Standard deviations of logarithms: for all lengths alike, and for the ratios between lengths.
FIRST_DOUBT = 1.0, 0.3
DOUBT_A_DOUBLING = 0.5, 0.15
DRIFT_A_STEP = 0.015, 0.002
NOISE, PREFILL_NOISE = 0.04, 0.15


class Timing(NamedTuple):
    seconds: float
    requests: int
    prompt_tokens: int


class StepTimes:
    def __init__(self, lengths: Sequence[int]) -> None:
        # The last entry of the state is for one prompt token.
        width = np.log1p([*lengths, 0])
        self._logs: Array = FIRST_SLOPE * width
        self._logs[-1] = -math.log(PROMPT_TOKENS_A_STEP)
        # Near lengths cost much the same, and a steep rise between two suggests one everywhere.
        self._ratios = np.outer(width, width) + np.minimum.outer(width, width) / 2
        self._ratios[-1, -1] = 9
        self._covariance = self._doubt(*FIRST_DOUBT)
        self._requests = self._step = 0

    def at_another_load(self, doublings: float) -> "StepTimes":
        """Return a first guess for a load that is this far away."""
        other = copy.copy(self)
        level, ratios = (doubt * doublings for doubt in DOUBT_A_DOUBLING)
        other._covariance = self._covariance + self._doubt(level, min(ratios, FIRST_DOUBT[1]))
        other._requests = 0
        return other

    def add(self, index: int, timing: Timing, step: int) -> None:
        """Take in the time of a step at the length of this index."""
        logs, covariance = self._logs, self._covariance
        if self._requests:
            resized = math.log(timing.requests / self._requests) ** 2 / 4
            covariance = covariance + self._doubt(*DRIFT_A_STEP) * (step - self._step) + resized
        decode, prefill = math.exp(logs[index]), math.exp(logs[-1]) * timing.prompt_tokens
        surprise = math.log(timing.seconds / (decode + prefill))
        prefill_share = prefill / (decode + prefill)
        shares = np.zeros_like(logs)
        shares[index], shares[-1] = 1 - prefill_share, prefill_share
        if not self._requests:  # The first time under a load tells only the machine's pace.
            logs, surprise, covariance = logs + surprise, 0.0, covariance + 1
        shared = covariance @ shares
        variance = shared @ shares + NOISE**2 + (PREFILL_NOISE * prefill_share) ** 2
        self._logs = logs + shared * (surprise / variance)
        self._covariance = covariance - np.outer(shared, shared / variance)
        self._requests, self._step = timing.requests, step

    def logs(self) -> list[float]:
        """Return the logarithm of each length's time, up to a constant."""
        return self._logs[:-1].tolist()

    def doubts(self, index: int) -> list[float]:
        """Return the standard deviation of each length's logarithm against this one's."""
        own = self._covariance.diagonal()
        return np.sqrt(abs(own + own[index] - 2 * self._covariance[index]))[:-1].tolist()

    def _doubt(self, level: float, ratios: float) -> Array:
        return level**2 + ratios**2 * self._ratios
