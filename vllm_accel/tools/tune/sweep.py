"""Decides which trials to run, in stages, and what to store of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from vllm_accel.plan.tuned_results import Winner
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Measurement, SearchSpace, Setting

# Given the first trial's lone step, the baseline to time around it, and how many trials wait.
Runner = Callable[[Setting, float, Setting | None, int], Measurement]
# A break-even with a wider margin would mislead the acceptance watch.
WIDEST_MARGIN = 0.15


def sweep(space: SearchSpace, run: Runner) -> list[Row]:
    """Try each backend at each length, then vary the draft's backend and options of the best."""
    trials: dict[Setting, Measurement] = {}
    excluded: set[str] = set()
    baseline: Setting | None = None

    def stage(settings: Iterable[Setting]) -> list[Row]:
        pending = list(settings)
        while pending := [s for s in pending if not excluded & {s.backend, s.draft_backend}]:
            setting = pending.pop(0)
            lone_steps = (trial.lone_step_seconds for trial in trials.values() if not trial.failure)
            trials[setting] = run(setting, next(lone_steps, 0), baseline, len(pending))
            if trials[setting].hopeless and setting.backend and not setting.draft_length:
                excluded.add(setting.backend)
        return ranking.rank(trials)

    rows = stage(map(Setting, space.contenders[0]))
    if not (plain := ranking.best(rows)):
        return rows
    baseline = plain.setting
    excluded.update(row.setting.backend for row in rows if row.wrong and row.setting.backend)
    rows = stage(Setting(name, n) for n, names in space.contenders.items() if n for name in names)
    if leader := _best_fixed(rows):
        others = space.contenders[leader.draft_length][leader.backend][1:]
        rows = stage(replace(leader, draft_backend=name) for name in others)
    if space.takes_schedule and (leader := _best_fixed(rows)):
        rows = stage(ranking.scheduled(leader, rows, space.max_num_seqs))
    if leader := _best_fixed(rows):
        longest = trials[leader].longest_text
        rows = stage(replace(leader, window=size) for size in space.windows if size < longest)
    if space.may_look_up and (leader := _best_fixed(rows)):
        # A copy is right for longer than a draft is, so a longer one may now pay.
        longest = max(n for n, backends in space.contenders.items() if leader.backend in backends)
        lengths = sorted({leader.draft_length, longest})
        rows = stage(replace(leader, draft_length=length, lookup=True) for length in lengths)
    return rows


def winners(space: SearchSpace, rows: list[Row]) -> tuple[Winner, ...]:
    """Choose the winner for each draft length, since the user may serve with any.

    One that noise could explain is left out, unless it keeps a server off a wrong backend.
    """
    avoids_a_fault, chosen = any(row.wrong for row in rows), []
    rows = [row for row in rows if not (row.setting.lookup or row.setting.window)]
    for n in space.contenders:
        row = ranking.best(row for row in rows if row.break_even and row.setting.draft_length == n)
        # What is stored comes from the timings alone, so chance in the prompts does not count.
        clear = row and row.step_margin <= WIDEST_MARGIN and row.stands_out(row.step_margin)
        if row and (clear or avoids_a_fault):
            backends = space.contested(row.setting), row.setting.draft_backend
            chosen.append(Winner(n, *backends, tuple(row.break_even.items())))
    return tuple(chosen)


def _best_fixed(rows: list[Row]) -> Setting | None:
    row = ranking.leader(row for row in rows if not row.setting.schedule)
    return row.setting if row else None
