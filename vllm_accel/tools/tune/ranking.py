"""Ranks the trials: speed-ups, break-evens and the setting to serve with."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, geometric_mean

from vllm_accel.tools.tune import agreement
from vllm_accel.tools.tune.records import Measurement, Setting

# A setting has to beat a plainer one by this much, and by its margin.
NOISE = 1.02
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Row:
    """One trial's figures, by concurrency and against the best setting without speculation.

    The true score may be higher or lower by the share `margin`. `step_margin` is the part of it
    that comes from timing, and so holds for the break-even too.
    """

    setting: Setting
    dropped: str | None = None
    wrong: bool = False
    acceptance_length: float | None = None
    tokens_per_second: dict[int, float] = field(default_factory=dict)
    speed_up: dict[int, float] = field(default_factory=dict)
    break_even: dict[int, float] = field(default_factory=dict)
    margin: float = 0.0
    step_margin: float = 0.0

    def stands_out(self, margin: float) -> bool:
        return abs(math.log(self.score)) > math.log1p(margin)

    @property
    def score(self) -> float:
        return geometric_mean(self.speed_up.values())


def rank(trials: Mapping[Setting, Measurement]) -> list[Row]:
    """Make a row of each trial, in their order. If plain decoding never ran, only of failures."""
    rows = {setting: Row(setting, t.failure) for setting, t in trials.items() if t.failure}
    finished = {setting: trial for setting, trial in trials.items() if setting not in rows}
    if all(setting.draft_length for setting in finished):
        return list(rows.values())
    rows |= {s: Row(s, why, wrong=True) for s, why in agreement.wrong_settings(finished).items()}
    sound = {setting: trial for setting, trial in trials.items() if setting not in rows}
    loads = sorted(set.intersection(*(set(trial.step_seconds) for trial in sound.values())))
    plain = {setting: t.step_seconds for setting, t in sound.items() if not setting.draft_length}
    speeds = {setting: 1 / geometric_mean(plain[setting][n] for n in loads) for setting in plain}
    baseline = _first_near_the_top(speeds)

    def error(trial: Measurement, load: int) -> float:
        drift = max(_drift(load, sound.values()), sound[baseline].step_errors.get(load, 0))
        return STANDARD_ERRORS * math.hypot(trial.step_errors.get(load, 0), drift)

    def cost(setting: Setting, load: int) -> float:
        """Measure a step in steps of plain decoding, as timed around this trial."""
        around = [steps[load] for steps in sound[setting].baselines if load in steps]
        return sound[setting].step_seconds[load] / geometric_mean(around or [plain[baseline][load]])

    def row(setting: Setting, trial: Measurement) -> Row:
        costs = {n: cost(setting, n) for n in loads}
        if setting.draft_length:
            if any(costs[n] * (NOISE + error(trial, n)) < 1 for n in loads):
                why = "its steps beat plain decoding's, so something else loaded the machine"
                return Row(setting, why)
            # Lookup may spare a step its later draft passes, more often here than on real text.
            without = Setting(setting.backend, setting.draft_length)
            floor = without if setting.lookup and without in sound else setting
            costs = {n: max(costs[n], cost(floor, n), 1) for n in loads}
        accepted = {n: _accepted(setting, n, trials) for n in loads}
        timing = 0 if setting == baseline else fmean(error(trial, n) for n in loads)
        fixed = setting.draft_length and not setting.schedule
        return Row(
            setting,
            acceptance_length=trial.acceptance_length if fixed else None,
            tokens_per_second={n: accepted[n] * n / trial.step_seconds[n] for n in loads},
            speed_up={n: accepted[n] / costs[n] for n in loads},
            break_even=costs if fixed else {},
            margin=math.hypot(timing, STANDARD_ERRORS * trial.acceptance_error),
            step_margin=timing,
        )

    return [rows.get(setting) or row(setting, trial) for setting, trial in trials.items()]


def _drift(load: int, trials: Iterable[Measurement]) -> float:
    """Estimate the standard error of a trial against its two baselines, from how those differ.

    With a spread s for any one timing, two differ by s * sqrt(2), and a third differs from their
    mean by s * sqrt(1.5). Few pairs may agree by chance, so they are trusted less.
    """
    pairs = ([steps[load] for steps in trial.baselines if load in steps] for trial in trials)
    squares = [math.log(pair[0] / pair[1]) ** 2 for pair in pairs if len(pair) == 2]
    return math.sqrt(0.75 * fmean(squares)) * (1 + 1 / len(squares)) if squares else 0


def drop_faulty_backends(methods: list[list[Row]]) -> None:
    """Drop a backend from every method's rows, if it was wrong where another backend was right."""
    wrong = [row.setting for rows in methods if leader(rows) for row in rows if row.wrong]
    faulty = {setting.backend for setting in wrong if not setting.draft_backend}
    for rows in methods:
        for place, row in enumerate(rows):
            if row.setting.backend in faulty and not row.dropped:
                rows[place] = Row(row.setting, "its output is wrong in another trial", wrong=True)


def best(rows: Iterable[Row]) -> Row | None:
    """Choose the first row that no other clearly beats. Give the plainest first."""
    sound = [row for row in rows if not row.dropped]

    def beats(one: Row, other: Row) -> bool:
        # Two that speculate answered the same prompts, so chance in those favours neither.
        alike = one.setting.draft_length and other.setting.draft_length
        return one.score > other.score * max(NOISE, 1 + (one.step_margin if alike else one.margin))

    plain = [row for row in sound if not row.setting.draft_length]
    sound = [row for row in sound if row in plain or all(beats(row, other) for other in plain)]
    return next((row for row in sound if not any(beats(other, row) for other in sound)), None)


def leader(rows: Iterable[Row]) -> Row | None:
    """Choose the best row that speculates, whether or not it beats plain decoding."""
    return best(row for row in rows if row.setting.draft_length)


def scheduled(like: Setting, rows: Iterable[Row], max_num_seqs: int) -> list[Setting]:
    """Give these backends a table of each concurrency's best length, unless one suits them all."""
    peers = [row for row in rows if not row.dropped and row.setting.backend == like.backend]
    peers = [row for row in peers if row.setting.draft_backend in (None, like.draft_backend)]
    loads = list(peers[0].speed_up)
    winners = [_first_near_the_top({row.setting: row.speed_up[n] for row in peers}) for n in loads]
    ends = [*(math.isqrt(low * high) for low, high in pairwise(loads)), max_num_seqs]
    lengths = [winner.draft_length for winner in winners]
    table: list[tuple[int, int, int]] = []
    for length, end, following in zip(lengths, ends, [*lengths[1:], None], strict=True):
        if length != following:
            table.append((table[-1][1] + 1 if table else 1, end, length))
    return [replace(like, draft_length=max(lengths), schedule=tuple(table))] if table[1:] else []


def _accepted(setting: Setting, load: int, trials: Mapping[Setting, Measurement]) -> float:
    """Return the acceptance length. A table has that of the trial with its length for this load."""
    if setting.schedule:
        fixed = replace(setting, draft_length=setting.length_at(load), schedule=())
        setting = fixed if fixed in trials else replace(fixed, draft_backend=None)
    return trials[setting].acceptance_length


def _first_near_the_top(scores: Mapping[Setting, float]) -> Setting:
    top = max(scores.values())
    return next(setting for setting, score in scores.items() if score * NOISE >= top)
