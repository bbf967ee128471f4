"""Chooses the draft length with the most expected tokens a second. It reads no clock."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_accel.runtime.length.acceptance import Acceptance
from vllm_accel.runtime.length.step_times import StepTimes, Timing

STEPS_A_MEASUREMENT = 3
# A length is tried if it would be the best when this many standard deviations quicker.
HOPE = 1.5
# No speed-up is reported while it is in more doubt than this.
MOST_DOUBT = 0.15

Bucket = tuple[float, float]


@dataclass(frozen=True)
class Load:
    requests: int
    context: int
    """The mean number of tokens that a request has."""

    @property
    def bucket(self) -> Bucket:
        """Return both in doublings. Graphs end at powers of two, and so do the buckets."""
        context = math.ceil(math.log2(max(self.context, 1024)) / 2) * 2
        return math.ceil(2 * math.log2(self.requests)) / 2, context


@dataclass(frozen=True)
class Report:
    length: int
    """The best length for the present load, whether or not another is being tried."""
    speed_up: float | None
    """Its tokens a second, against those of length 0."""
    break_even: float | None
    """The tokens a step at which it pays. If it is 0, those at which the next length would."""


class Controller:
    def __init__(self, lengths: Sequence[int]) -> None:
        """`lengths` ascend from 0."""
        self.lengths = tuple(lengths)
        self._acceptance = Acceptance(lengths[-1])
        self._times: dict[Bucket, StepTimes] = {}
        self._unmeasured: dict[tuple[Bucket, int], list[Timing]] = defaultdict(list)
        self._chosen: dict[Bucket, int] = {}
        self._measured_last: int | None = None
        self._step = 0

    def choose(self, load: Load) -> int:
        """Return the length to draft. It stands for this load until there is a new measurement."""
        bucket = load.bucket
        if bucket not in self._chosen:
            self._chosen[bucket] = self.lengths[self._to_use(self._times_for(bucket))]
        return self._chosen[bucket]

    def count(self, length: int, drafts: Mapping[int, int]) -> None:
        """Take in a step's drafts, counted by the number of tokens that were accepted."""
        self._step += 1
        self._acceptance.add(length, drafts)

    def time(self, load: Load, length: int, seconds: float, prompt_tokens: int = 0) -> None:
        """Take in the time of a step that both verified and drafted at this length."""
        bucket = load.bucket
        timings = self._unmeasured[bucket, length]
        timings.append(Timing(seconds, load.requests, prompt_tokens))
        if len(timings) == STEPS_A_MEASUREMENT:
            times = self._times[bucket] = self._times_for(bucket)
            times.add(index := self.lengths.index(length), timings, self._step)
            rates = self._rates(times)
            times.postpone(index, math.expm1(max(rates) - rates[index]))
            self._unmeasured.clear()  # Steps of one measurement must be close in time.
            self._chosen.clear()
            self._measured_last = length

    def report(self, load: Load) -> Report:
        times = self._times_for(load.bucket)
        best = self._best(times)
        length, compared, logs = self.lengths[best], max(best, 1), times.logs()
        if times.doubts(0)[compared] > MOST_DOUBT:
            return Report(length, None, None)
        speed_up = self._acceptance.tokens()[length] / math.exp(logs[best] - logs[0])
        return Report(length, speed_up, math.exp(logs[compared] - logs[0]))

    def _to_use(self, times: StepTimes) -> int:
        """Return the index of the best length, or of one that is worth a try."""
        best = self._best(times)
        if self._measured_last not in (None, self.lengths[best]):
            return best  # Only a ratio to the best length can be learnt, so the two take turns.
        for neighbour in (best + 1, best - 1):
            if times.is_overdue(neighbour):
                return neighbour
        tokens = self._acceptance.tokens(hopeful_from=self.lengths[best])
        hopes = zip(self.lengths, times.logs(), times.doubts(best), strict=True)
        rates = [math.log(tokens[length]) - log + HOPE * doubt for length, log, doubt in hopes]
        return rates.index(max(rates))

    def _best(self, times: StepTimes) -> int:
        rates = self._rates(times)
        return rates.index(max(rates))

    def _rates(self, times: StepTimes) -> list[float]:
        """Return the logarithm of each length's tokens a second."""
        tokens = self._acceptance.tokens()
        return [math.log(tokens[k]) - t for k, t in zip(self.lengths, times.logs(), strict=True)]

    def _times_for(self, bucket: Bucket) -> StepTimes:
        if bucket in self._times:
            return self._times[bucket]
        if not self._times:
            return StepTimes(self.lengths)
        nearest = min(self._times, key=lambda known: math.dist(known, bucket))
        return self._times[nearest].at_another_load(math.dist(nearest, bucket))
