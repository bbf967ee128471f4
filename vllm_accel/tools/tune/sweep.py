"""Decides which trials to run, in stages, and what to keep of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vllm_accel.spec_decode.tuned import Measured, Winner
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Candidates, Outcome, Setting

Runner = Callable[[Setting, float | None], Outcome]
"""Runs one trial, given the lone step of the first that worked."""


def grid(candidates: Candidates) -> list[Setting]:
    """Every backend of the target at every draft length, the plainest first."""
    return [
        Setting(backend, length)
        for length, backends in candidates.contenders.items()
        for backend in backends
    ]


def sweep(candidates: Candidates, run: Runner, expect: Callable[[int], None]) -> list[Row]:
    """The grid; then the draft's other backends beside its winner; then a table of lengths.

    `expect` hears of each change in the number of trials.
    """
    outcomes: dict[Setting, Outcome] = {}
    hopeless: set[str | None] = set()

    def stage(settings: Iterable[Setting]) -> list[Row]:
        pending = list(settings)
        while pending := [each for each in pending if not _uses(each, hopeless)]:
            expect(len(outcomes) + len(pending))
            setting = pending.pop(0)
            usual = (each.lone_step_seconds for each in outcomes.values() if not each.failure)
            outcomes[setting] = run(setting, next(usual, None))
            if outcomes[setting].hopeless and not setting.draft_length:
                hopeless.add(setting.backend)
        return ranking.rows(outcomes)

    rows = stage(each for each in grid(candidates) if not each.draft_length)
    if all(each.dropped for each in rows):
        return rows
    hopeless |= {each.setting.backend for each in rows if _is_wrong(each, outcomes)}
    rows = stage(each for each in grid(candidates) if each.draft_length)
    if leader := _best_speculating(rows):
        others = candidates.contenders[leader.draft_length][leader.backend][1:]
        rows = stage(replace(leader, draft_backend=name) for name in others)
    if candidates.takes_schedule and (leader := _best_speculating(rows)):
        table = ranking.scheduled(leader, rows, candidates.max_num_seqs)
        rows = stage([table] if table else [])
    return rows


def to_store(candidates: Candidates, rows: list[Row]) -> Measured | None:
    """Each draft length's winner, since the user may serve with any of them."""
    winners = []
    for length in filter(None, candidates.contenders):
        fixed = (each for each in rows if each.break_even and each.setting.draft_length == length)
        if row := ranking.best(fixed):
            backends = candidates.contested(row.setting), row.setting.draft_backend
            winners.append(Winner(length, *backends, tuple(row.break_even.items())))
    return Measured(candidates.key, tuple(winners)) if winners else None


def _best_speculating(rows: list[Row]) -> Setting | None:
    row = ranking.best(each for each in rows if each.setting.draft_length)
    return row.setting if row else None


def _is_wrong(row: Row, outcomes: dict[Setting, Outcome]) -> bool:
    return bool(row.dropped) and not outcomes[row.setting].failure


def _uses(setting: Setting, backends: set[str | None]) -> bool:
    return bool({setting.backend, setting.draft_backend} & backends - {None})
