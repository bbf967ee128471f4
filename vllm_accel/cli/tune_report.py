"""Prints what tune measured, and the command to serve with. The best method comes first."""

from collections.abc import Iterator
from dataclasses import asdict

from vllm_accel.cli import measuring
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.serve_command import Command, from_config_file, serve_command
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.session import Tuning


def print_json(tuning: Tuning, methods: dict[str, list[Row]], server: Command) -> None:
    def flat(row: Row) -> dict[str, object]:
        config = tuning.space(row.setting.method).speculative_config(row.setting) or {}
        fields, draft = asdict(row), hidden(config.get("model", "")) or None
        return fields.pop("setting") | {"method": config.get("method"), "draft": draft} | fields

    first = next(iter(methods))
    best = ranking.best(methods[first])
    report = {
        "best": best and flat(best),
        "conclusion": hidden(ranking.conclusion(methods[first], first)),
        "command": best and _command(tuning, best, server),
        "trials": list({r.setting: flat(r) for rows in methods.values() for r in rows}.values()),
        "ranking": list(map(flat, _leaders(methods))),
        "unfit": [{"label": hidden(k), "why": hidden(why)} for k, why in tuning.unfit.items()],
        "stored": tuning.stored.get(first),
        "tiles": tuning.tiles,
    }
    measuring.print_json(report)


def print_text(tuning: Tuning, methods: dict[str, list[Row]], server: Command) -> None:
    for tiles in tuning.tiles:
        outcome = tiles.get("failure") or f"{tiles['speed_up']:.2f}x as fast as the built-in tiles"
        print(f"Tiles for {tiles['layer']}: {outcome}.")
    for method, rows in reversed(methods.items()):
        context = tuning.space(method).input_len
        print(f"Decoded tokens a second for {hidden(method)}, at {context} tokens of context:")
        if sound := [row for row in rows if not row.dropped]:
            rates = [f"{load} at once" for load in sound[0].speed_up]
            headings = ["Backend", "Draft length", "Acceptance length", *rates, "Speed-up"]
            measuring.console().print(measuring.table(headings, map(_cells, sound), words=2))
        print(hidden("\n".join([*_notes(tuning, method, rows), ""])))
    for name, why in tuning.unfit.items():
        print(hidden(f"Left out {name}: {why}"))
    if tuning.logs.exists():
        print(f"The trials' logs are in {tuning.logs}")
    if len(methods) > 1:
        leaders = [(r.setting.method, r.setting.drafting, r.gain) for r in _leaders(methods)]
        headings = ["Method", "Draft length", "Speed-up over no speculation"]
        measuring.console().print(measuring.table(headings, leaders, words=2), "")
    first = next(iter(methods))
    print(hidden(ranking.conclusion(methods[first], first)))
    if best := ranking.best(methods[first]):
        print(_command(tuning, best, server))


def _leaders(methods: dict[str, list[Row]]) -> Iterator[Row]:
    return filter(None, (ranking.leader(rows, method) for method, rows in methods.items()))


def _command(tuning: Tuning, best: Row, server: Command) -> str:
    space, flags = tuning.space(best.setting.method), server.flags
    config = space.speculative_config(best.setting)
    variables = dict(server.variables) | space.variables(best.setting)
    return serve_command(server.target, flags, config, variables, from_config_file(flags))


def _cells(row: Row) -> list[str]:
    accepted = f"{row.acceptance_length:.2f}" if row.acceptance_length else ""
    rates = [f"{rate:,.0f}" for rate in row.tokens_per_second.values()]
    return [row.setting.backends, row.setting.drafting, accepted, *rates, row.gain]


def _notes(tuning: Tuning, method: str, rows: list[Row]) -> Iterator[str]:
    yield from (f"Dropped {row.setting}: {row.dropped}" for row in rows if row.dropped)
    if not (leader := ranking.leader(rows, method)):
        return
    space, stored = tuning.space(method), tuning.stored.get(method)
    if space.ranks > 1:
        yield f"The requests and tokens are those of one of the {space.ranks} data-parallel ranks."
    if too_many := set(space.concurrencies) - set(leader.speed_up):
        yield f"Concurrency {min(too_many)} is left out, since the KV cache is too small for it."
    lengths = {load: f", drafting {length}" for _, load, length in leader.schedule}
    yield f"\nSpeed-up by concurrency with draft length {leader.setting.drafting}:"
    yield from (f"{n:>6}  {gain:.2f}x{lengths.get(n, '')}" for n, gain in leader.speed_up.items())
    if fixed := ranking.best(row for row in rows if row.break_even and not row.setting.auto):
        points = fixed.break_even.items()
        yield f"\nWith draft length {fixed.setting.drafting}: {measuring.break_even(points)}"
    noise = "Nothing is stored, since noise could explain these timings. Try an idle machine."
    yield f"The result is stored in {stored}" if stored else noise
