"""Ranks the trials: speed-ups, break-evens and the setting to serve with."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from vllm_accel.tools.tune import agreement
from vllm_accel.tools.tune.records import Outcome, Setting

NOISE = 1.02
"""A setting has to beat a plainer one by this much."""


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
        steps, usual = sound[setting].step_seconds, sound[baseline].step_seconds
        fixed = bool(setting.draft_length and not setting.schedule)
        return Row(
            setting,
            acceptance_length=sound[setting].acceptance_length if fixed else None,
            tokens_per_second=rates[setting],
            speed_up={n: rates[setting][n] / rates[baseline][n] for n in fitting},
            break_even={n: steps[n] / usual[n] for n in fitting if fixed},
        )

    return [row(setting) for setting in outcomes]


def best(candidates: Iterable[Row]) -> Row | None:
    """By mean speed-up over the concurrencies. Give the plainest first."""
    sound = {each.setting: each for each in candidates if not each.dropped}
    scores = {setting: each.score for setting, each in sound.items()}
    return sound[_first_near_the_top(scores)] if sound else None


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
    if wrong.schedule or wrong.draft_backend or setting.backend != wrong.backend:
        return False
    return bool(setting.draft_length)


def _rate(setting: Setting, concurrency: int, outcomes: Mapping[Setting, Outcome]) -> float:
    """Under a table, acceptance is that of the trial with this concurrency's draft length."""
    length = setting.length_at(concurrency)
    alike = Setting(setting.backend, length, setting.draft_backend)
    if alike not in outcomes:
        alike = Setting(setting.backend, length)
    accepted = outcomes[alike].acceptance_length
    return accepted * concurrency / outcomes[setting].step_seconds[concurrency]


def _first_near_the_top(scores: Mapping[Setting, float]) -> Setting:
    top = max(scores.values())
    return next(setting for setting, score in scores.items() if score * NOISE >= top)
