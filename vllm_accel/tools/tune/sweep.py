"""Decides which trials to run, in stages, and what to keep of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vllm_accel.plan.tuned_results import Measured, Winner
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Candidates, Outcome, Setting

Runner = Callable[[Setting, float | None, Setting | None], Outcome]
"""Runs one trial, given the lone step of the first that worked, and the baseline to time by it."""
ROUGHEST = 0.15
"""A break-even with a wider margin would mislead the watch."""


def grid(candidates: Candidates) -> list[Setting]:
    """Every backend of the target at every draft length, the plainest first."""
    return [
        Setting(backend, length)
        for length, backends in candidates.contenders.items()
        for backend in backends
    ]


def sweep(candidates: Candidates, run: Runner, expect: Callable[[int], None]) -> list[Row]:
    """The grid; then, beside its winner, the draft's backends, a table, windows and lookup.

    `expect` hears of each change in the number of trials.
    """
    outcomes: dict[Setting, Outcome] = {}
    hopeless: set[str | None] = set()
    baseline: Setting | None = None

    def stage(settings: Iterable[Setting]) -> list[Row]:
        pending = list(settings)
        while pending := [each for each in pending if not _uses(each, hopeless)]:
            expect(len(outcomes) + len(pending))
            setting = pending.pop(0)
            usual = (each.lone_step_seconds for each in outcomes.values() if not each.failure)
            outcomes[setting] = run(setting, next(usual, None), baseline)
            if outcomes[setting].hopeless and not setting.draft_length:
                hopeless.add(setting.backend)
        return ranking.rows(outcomes)

    rows = stage(each for each in grid(candidates) if not each.draft_length)
    if not (plain := ranking.best(rows)):
        return rows
    baseline = plain.setting
    hopeless |= {each.setting.backend for each in rows if _is_wrong(each, outcomes)}
    rows = stage(each for each in grid(candidates) if each.draft_length)
    if leader := _best_speculating(rows):
        others = candidates.contenders[leader.draft_length][leader.backend][1:]
        rows = stage(replace(leader, draft_backend=name) for name in others)
    if not (leader := _best_speculating(rows)):
        return rows
    if candidates.takes_schedule:
        table = ranking.scheduled(leader, rows, candidates.max_num_seqs)
        rows = stage([table] if table else [])
    longest = outcomes[leader].longest_text
    rows = stage(replace(leader, window=each) for each in candidates.windows if each < longest)
    fixed = [each for each in rows if not each.setting.schedule]
    if candidates.may_look_up and (leader := _best_speculating(fixed)):
        # A copy is right for longer than a draft is, so a longer one may now pay.
        served = (n for n, backends in candidates.contenders.items() if leader.backend in backends)
        lengths = sorted({leader.draft_length, max(served)})
        rows = stage(replace(leader, draft_length=each, lookup=True) for each in lengths)
    return rows


def to_store(candidates: Candidates, rows: list[Row], target: str = "") -> Measured | None:
    """Each draft length's winner, since the user may serve with any, if it is clear of noise."""
    rows = [each for each in rows if not each.setting.has_options]
    winners = []
    for length in filter(None, candidates.contenders):
        fixed = (each for each in rows if each.break_even and each.setting.draft_length == length)
        row = ranking.best(fixed)
        # What is stored comes from the timings alone, so chance in the prompts does not count.
        if row and row.step_margin <= ROUGHEST and row.stands_out(row.step_margin):
            backends = candidates.contested(row.setting), row.setting.draft_backend
            winners.append(Winner(length, *backends, tuple(row.break_even.items())))
    about = f"{candidates.label}, for {target}" if target else candidates.label
    return Measured(candidates.key, tuple(winners), hidden(about)) if winners else None


def _best_speculating(rows: list[Row]) -> Setting | None:
    row = ranking.best(each for each in rows if each.setting.draft_length)
    return row.setting if row else None


def _is_wrong(row: Row, outcomes: dict[Setting, Outcome]) -> bool:
    return bool(row.dropped) and not outcomes[row.setting].failure


def _uses(setting: Setting, backends: set[str | None]) -> bool:
    return bool({setting.backend, setting.draft_backend} & backends - {None})
