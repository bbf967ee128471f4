"""Ranks the trials: speed-ups, break-evens and the setting to serve with."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from vllm_accel.tools.tune import agreement
from vllm_accel.tools.tune.records import Outcome, Setting

NOISE = 1.02
"""A setting has to beat a plainer one by this much, and by its margin."""
STANDARD_ERRORS = 2
IMPOSSIBLE = (
    "its step took {:.2f} of a plain one, which does less, so something else loaded the machine"
)


@dataclass(frozen=True)
class Row:
    setting: Setting
    dropped: str | None = None
    """Why it is out of the sweep."""
    acceptance_length: float | None = None
    tokens_per_second: dict[int, float] = field(default_factory=dict)
    """Of decoding, by concurrency."""
    speed_up: dict[int, float] = field(default_factory=dict)
    """Over the best setting without speculation."""
    break_even: dict[int, float] = field(default_factory=dict)
    """The acceptance length at which the speed-up would be 1."""
    margin: float = 0.0
    """The true score may be this share higher or lower."""
    step_margin: float = 0.0
    """The part of it that comes from timing, and so holds for the break-even."""

    def stands_out(self, margin: float) -> bool:
        """Whether it is faster or slower than the baseline by more than that."""
        return abs(math.log(self.score)) > math.log1p(margin)

    @property
    def score(self) -> float:
        return statistics.geometric_mean(self.speed_up.values())


def rows(outcomes: Mapping[Setting, Outcome]) -> list[Row]:
    """In the order given. Without a working trial of plain decoding, only the failures."""
    dropped = {setting: each.failure for setting, each in outcomes.items() if each.failure}
    plain = [setting for setting in outcomes if not setting.draft_length and setting not in dropped]
    if not plain:
        return [Row(setting, why) for setting, why in dropped.items()]
    reference = agreement.most_trusted([outcomes[setting] for setting in plain])
    for setting, outcome in outcomes.items():
        if setting not in dropped and (fault := agreement.fault(outcome, reference)):
            dropped[setting] = fault
    # A backend that is wrong at one draft length is not to be trusted at another.
    for wrong in [setting for setting in dropped if not outcomes[setting].failure]:
        for setting in outcomes:
            if setting not in dropped and _shares_the_fault(setting, wrong):
                dropped[setting] = f"its output is wrong with draft length {wrong.drafting}"

    sound = {setting: each for setting, each in outcomes.items() if setting not in dropped}
    fitting = sorted(set.intersection(*(set(each.step_seconds) for each in sound.values())))
    rates = {setting: {n: _rate(setting, n, outcomes) for n in fitting} for setting in sound}
    baseline = _first_near_the_top(
        {each: statistics.geometric_mean(rates[each].values()) for each in plain if each in sound}
    )

    def row(setting: Setting) -> Row:
        if setting in dropped:
            return Row(setting, dropped[setting])
        outcome, costs = sound[setting], cost(setting)
        errors = {n: math.hypot(outcome.step_errors.get(n, 0), wander[n]) for n in fitting}
        lowest = min(fitting, key=lambda n: costs[n] * (NOISE + STANDARD_ERRORS * errors[n]))
        if setting.draft_length and costs[lowest] * (NOISE + STANDARD_ERRORS * errors[lowest]) < 1:
            return Row(setting, IMPOSSIBLE.format(costs[lowest]))
        # Lookup may spare a step its later draft passes, more often on these contexts than on text.
        without = replace(setting, lookup=False, window=None, draft_backend=None)
        if setting.lookup and without in sound:
            costs = {n: max(costs[n], floor) for n, floor in cost(without).items()}
        costs = {n: max(each, 1) if setting.draft_length else each for n, each in costs.items()}
        timing = 0 if setting == baseline else statistics.fmean(errors.values())
        fixed = bool(setting.draft_length and not setting.schedule)
        return Row(
            setting,
            acceptance_length=outcome.acceptance_length if fixed else None,
            tokens_per_second=rates[setting],
            speed_up={n: _accepted(setting, n, outcomes) / costs[n] for n in fitting},
            break_even=costs if fixed else {},
            margin=STANDARD_ERRORS * math.hypot(timing, outcome.acceptance_error),
            step_margin=STANDARD_ERRORS * timing,
        )

    def cost(setting: Setting) -> dict[int, float]:
        """Of a step, in steps of the baseline as it was timed around this trial."""
        steps, usual = sound[setting].step_seconds, sound[baseline].step_seconds
        around = {n: [b[n] for b in sound[setting].baselines if n in b] for n in fitting}
        return {n: steps[n] / statistics.geometric_mean(around[n] or [usual[n]]) for n in fitting}

    wander = {n: _wander(n, sound.values(), sound[baseline].step_errors.get(n, 0)) for n in fitting}
    return [row(setting) for setting in outcomes]


def _wander(concurrency: int, outcomes: Iterable[Outcome], least: float) -> float:
    """The standard error of one trial against its two baselines, from how much those differ.

    With a spread s for any one timing, two differ by s * sqrt(2), and a third differs from their
    mean by s * sqrt(1.5). Few pairs may agree by chance, so they are trusted less.
    """
    pairs = ([b[concurrency] for b in each.baselines if concurrency in b] for each in outcomes)
    squares = [math.log(pair[0] / pair[1]) ** 2 for pair in pairs if len(pair) == 2]
    if not squares:
        return least
    return max(least, math.sqrt(0.75 * statistics.fmean(squares)) * (1 + 1 / len(squares)))


def best(candidates: Iterable[Row]) -> Row | None:
    """The plainest that no other clearly beats in mean speed-up. Give the plainest first."""
    sound = [each for each in candidates if not each.dropped]

    def beats(one: Row, other: Row) -> bool:
        # Two that speculate answered the same prompts, so chance in those favours neither.
        alike = one.setting.draft_length and other.setting.draft_length
        margin = one.step_margin if alike else one.margin
        return one.score > other.score * max(NOISE, 1 + margin)

    if plain := [row for row in sound if not row.setting.draft_length]:
        sound = [row for row in sound if row in plain or all(beats(row, each) for each in plain)]
    return next((row for row in sound if not any(beats(each, row) for each in sound)), None)


def scheduled(like: Setting, ranked: Iterable[Row], max_num_seqs: int) -> Setting | None:
    """These backends with each concurrency's own best length, unless one length suits them all."""
    peers = [
        each
        for each in ranked
        if not each.dropped
        and each.setting.backend == like.backend
        and each.setting.draft_backend in (None, like.draft_backend)
    ]
    concurrencies = list(peers[0].speed_up)
    lengths = [
        _first_near_the_top({each.setting: each.speed_up[n] for each in peers}).draft_length
        for n in concurrencies
    ]
    ends = [*(math.isqrt(low * high) for low, high in pairwise(concurrencies)), max_num_seqs]
    table: list[tuple[int, int, int]] = []
    for length, spans in groupby(zip(lengths, ends, strict=True), key=lambda span: span[0]):
        table.append((table[-1][1] + 1 if table else 1, list(spans)[-1][1], length))
    if len(table) == 1:
        return None
    return Setting(like.backend, max(lengths), like.draft_backend, tuple(table))


def _shares_the_fault(setting: Setting, wrong: Setting) -> bool:
    """A fault in verifying says nothing against plain decoding, nor a table's against a length."""
    if (
        wrong.schedule
        or wrong.draft_backend
        or wrong.has_options
        or setting.backend != wrong.backend
    ):
        return False
    return bool(setting.draft_length)


def _rate(setting: Setting, concurrency: int, outcomes: Mapping[Setting, Outcome]) -> float:
    accepted = _accepted(setting, concurrency, outcomes)
    return accepted * concurrency / outcomes[setting].step_seconds[concurrency]


def _accepted(setting: Setting, concurrency: int, outcomes: Mapping[Setting, Outcome]) -> float:
    """Under a table, it is that of the trial with this concurrency's draft length."""
    if not setting.schedule:
        return outcomes[setting].acceptance_length
    length = setting.length_at(concurrency)
    alike = Setting(setting.backend, length, setting.draft_backend)
    if alike not in outcomes:
        alike = Setting(setting.backend, length)
    return outcomes[alike].acceptance_length


def _first_near_the_top(scores: Mapping[Setting, float]) -> Setting:
    top = max(scores.values())
    return next(setting for setting, score in scores.items() if score * NOISE >= top)
