"""Ranks the trials: speed-ups, break-evens and the setting to serve with."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from statistics import fmean, geometric_mean, stdev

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
    is_baseline: bool = False
    schedule: tuple[tuple[int, int, int], ...] = ()
    """For `auto`: from this concurrency, to that one, the best length is so many tokens."""

    def stands_out(self, margin: float) -> bool:
        return abs(math.log(self.score)) > math.log1p(margin)

    @property
    def score(self) -> float:
        return geometric_mean(self.speed_up.values())

    @property
    def gain(self) -> str:
        return f"{self.score:.2f}x" + f" +/- {self.score * self.margin:.2f}" * bool(self.margin)


def rank(trials: Mapping[Setting, Measurement], repeats: Sequence[Measurement]) -> list[Row]:
    """Make a row of each trial, in their order. `repeats` are later timings of the baseline."""
    rows = {setting: Row(setting, t.failure) for setting, t in trials.items() if t.failure}
    if not (finished := {setting: t for setting, t in trials.items() if not t.failure}):
        return list(rows.values())
    rows |= {s: Row(s, why, wrong=True) for s, why in agreement.wrong_settings(finished).items()}
    sound = {setting: trial for setting, trial in trials.items() if setting not in rows}
    plain = {setting: t.step_seconds for setting, t in sound.items() if not setting.draft_length}
    common = set.intersection(*map(set, plain.values()))
    slowness = {setting: geometric_mean(plain[setting][n] for n in common) for setting in plain}
    baseline = next(s for s in plain if slowness[s] <= NOISE * min(slowness.values()))
    timings = [plain[baseline], *(trial.step_seconds for trial in repeats if not trial.failure)]
    loads = sorted(common.intersection(*timings, *(t.step_seconds for t in sound.values())))
    engine_of = {part: setting for setting in reversed(sound) for part in setting.parts}

    def error(setting: Setting, load: int) -> float:
        drift = max(_drift([t[load] for t in timings]), sound[baseline].step_errors.get(load, 0))
        return STANDARD_ERRORS * math.hypot(sound[setting].step_errors.get(load, 0), drift)

    def timed(setting: Setting, load: int) -> float:
        """Measure a step in steps of the baseline. The other plain backends ran near its first."""
        beside = timings if setting.draft_length else timings[:1]
        return sound[setting].step_seconds[load] / geometric_mean(steps[load] for steps in beside)

    def cost(setting: Setting, load: int) -> float:
        # Lookup may spare a step its later draft passes, more often here than on real text.
        without = replace(setting, lookup=False)
        steps = max(timed(each, load) for each in (setting, without) if each in sound)
        # No length is quicker than plain decoding, so an engine that was had a quicker machine.
        pace = min(timed(engine_of[setting], load), 1)
        return steps / pace if setting.draft_length else steps

    def speed_up(setting: Setting, load: int) -> float:
        return sound[setting].acceptance_length / cost(setting, load)

    def row(setting: Setting) -> Row:
        """For `auto`, take the speeds of its best lengths, and the rest from its longest."""
        parts = [part for part in setting.parts if part in sound]
        fixed = [part for part in parts if part.draft_length and not part.auto]
        if any(timed(part, n) * (NOISE + error(part, n)) < 1 for part in fixed for n in loads):
            why = "its steps beat plain decoding's, so something else loaded the machine"
            return Row(setting, why)
        used = {n: max(parts, key=partial(speed_up, load=n)) for n in loads}
        seconds = {n: sound[used[n]].step_seconds[n] for n in loads}
        timing = 0 if setting == baseline else fmean(error(used[n], n) for n in loads)
        chance = STANDARD_ERRORS * fmean(sound[used[n]].acceptance_error for n in loads)
        spans = ((low + 1, n, used[n].timed_length) for low, n in pairwise([0, *loads]))
        return Row(
            setting,
            acceptance_length=sound[fixed[-1]].acceptance_length if fixed else None,
            tokens_per_second={n: sound[used[n]].acceptance_length * n / seconds[n] for n in loads},
            speed_up={n: speed_up(used[n], n) for n in loads},
            break_even={n: cost(fixed[-1], n) for n in loads if fixed},
            margin=math.hypot(timing, chance),
            step_margin=timing,
            is_baseline=setting == baseline,
            schedule=tuple(spans) if setting.auto else (),
        )

    return [rows.get(setting) or row(setting) for setting in trials]


def _drift(seconds: list[float]) -> float:
    """Estimate how far a trial's timing strays. Few may agree by chance, so they count for less."""
    return stdev(map(math.log, seconds)) * (1 + 2 / len(seconds)) if seconds[1:] else 0


def without_faulty_backends(rows: list[Row]) -> list[Row]:
    """Drop a backend for every method, if it was wrong where another backend was right."""
    wrong = [row.setting for row in rows if row.wrong and leader(rows, row.setting.method)]
    faulty = {setting.backend for setting in wrong if not setting.draft_backend}
    dropped = partial(Row, dropped="its output is wrong in another trial", wrong=True)
    return [r if r.dropped or r.setting.backend not in faulty else dropped(r.setting) for r in rows]


def best(rows: Iterable[Row]) -> Row | None:
    """Choose the first row that no other clearly beats. Give the plainest first."""
    sound = [row for row in rows if not row.dropped]
    held = {part for row in sound for part in row.setting.parts[1:]}  # `auto` does as well.
    sound = [row for row in sound if row.setting not in held]

    def beats(one: Row, other: Row) -> bool:
        # Two that speculate answered the same prompts, so chance in those favours neither.
        alike = one.setting.draft_length and other.setting.draft_length
        return one.score > other.score * max(NOISE, 1 + (one.step_margin if alike else one.margin))

    plain = [row for row in sound if not row.setting.draft_length]
    sound = [row for row in sound if row in plain or all(beats(row, other) for other in plain)]
    return next((row for row in sound if not any(beats(other, row) for other in sound)), None)


def leader(rows: Iterable[Row], method: str) -> Row | None:
    """Choose a method's best row, whether or not it beats plain decoding."""
    return best(row for row in rows if row.setting.method == method)


def conclusion(rows: list[Row], method: str) -> str:
    if not (chosen := best(rows)):
        return "The target did not run correctly with any backend."
    if chosen.setting.draft_length:
        return f"Speculate with {chosen.setting}: that gives {chosen.gain} the speed."
    if not (top := leader(rows, method)):
        return "No trial with speculation worked. `vllm-accel check` may say why."
    doubt = " That is within the noise: a quieter machine or more prompts may tell."
    verdict = f"Do not speculate: at best this draft gives {top.gain} the speed."
    return verdict if top.stands_out(top.margin) else verdict + doubt
