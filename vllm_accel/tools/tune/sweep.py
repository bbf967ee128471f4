"""Decides which engines to start, and what to store of their results."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from vllm_accel.plan.lengths import candidates
from vllm_accel.plan.tuned_results import Winner
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.records import Measurement, SearchSpace, Setting

# Takes a trial's place in the plan, its setting, and the first trial's lone step.
Runner = Callable[[int, Setting, float], list[Measurement]]
Change = dict[str, Any]
# A break-even with a wider margin would mislead the acceptance watch.
WIDEST_MARGIN = 0.15


def planned(spaces: Mapping[str, SearchSpace]) -> Iterator[Setting | Change]:
    """List the trials: each backend alone and with each method, then changes to a method's best."""
    yield from map(Setting, next(iter(spaces.values())).contenders[0])
    for method, space in spaces.items():
        for backend in space.backends:
            lengths = [n for n, backends in space.contenders.items() if n and backend in backends]
            covered = candidates(max(lengths)) if lengths and space.auto else ()
            yield from (Setting(backend, n, method=method, auto=True) for n in covered[-1:])
            yield from (Setting(backend, n, method=method) for n in lengths if n not in covered)
        others = (names[1:] for targets in space.contenders.values() for names in targets.values())
        changes: list[Change] = [{"draft_backend": name} for name in sorted(set().union(*others))]
        changes += [{"window": size} for size in space.windows]
        changes += [{"sampled": True}] * bool(space.sampling)
        changes += [{"lookup": True}] * space.may_look_up
        if space.may_look_up and not space.auto:
            # A copy is right for longer than a draft is, so a longer one may now pay.
            changes.append({"lookup": True, "draft_length": max(space.contenders)})
        yield from (change | {"method": method} for change in changes)


def sweep(spaces: Mapping[str, SearchSpace], run: Runner) -> list[Row]:
    """Run the planned trials, apart from those that earlier ones have made pointless."""
    trials: dict[Setting, Measurement] = {}
    repeats: list[Measurement] = []
    rows: list[Row] = []
    for place, step in enumerate(planned(spaces)):
        setting = step if isinstance(step, Setting) else _changed(step, spaces, rows)
        lost = (row.setting for row in rows if row.wrong or trials[row.setting].hopeless)
        excluded = {plain.backend for plain in lost if not plain.draft_length}
        if not setting or setting in trials or excluded & {setting.backend, setting.draft_backend}:
            continue
        baseline = next((row.setting for row in rows if row.is_baseline), None)
        if setting.draft_length and not baseline:
            break
        usual = next((trial.lone_step_seconds for trial in trials.values() if not trial.failure), 0)
        trials.update(zip(setting.parts, run(place, setting, usual), strict=False))
        if baseline and setting.draft_length and not trials[setting].failure:
            repeats += run(place, baseline, 0)  # A machine's speed drifts.
        rows = ranking.rank(trials, repeats)
    return ranking.without_faulty_backends(rows)


def _changed(change: Change, spaces: Mapping[str, SearchSpace], rows: list[Row]) -> Setting | None:
    """Apply a change to its method's best setting so far, unless its backends rule that out."""
    if not (leader := ranking.leader(rows, change["method"])):
        return None
    setting = replace(leader.setting, **change)
    drafts = spaces[setting.method].contenders[setting.draft_length].get(setting.backend)
    return setting if drafts is not None and setting.draft_backend in (None, *drafts[1:]) else None


def winners(space: SearchSpace, rows: list[Row]) -> tuple[Winner, ...]:
    """Choose one method's winner for each draft length, since the user may serve with any.

    One that noise could explain is left out, unless it keeps a server off a wrong backend.
    """
    avoids_a_fault, chosen = any(row.wrong for row in rows), []
    rows = [r for r in rows if not (r.setting.lookup or r.setting.window or r.setting.sampled)]
    rows = [row for row in rows if row.break_even and not row.setting.auto]
    for n in sorted({row.setting.draft_length for row in rows}):
        row = ranking.best(row for row in rows if row.setting.draft_length == n)
        # What is stored comes from the timings alone, so chance in the prompts does not count.
        clear = row and row.step_margin <= WIDEST_MARGIN and row.stands_out(row.step_margin)
        if row and (clear or avoids_a_fault):
            backends = space.contested(row.setting), row.setting.draft_backend
            chosen.append(Winner(n, *backends, tuple(row.break_even.items())))
    return tuple(chosen)
