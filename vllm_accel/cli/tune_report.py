"""Prints what tune measured, and the command to serve with."""

from collections.abc import Iterator
from dataclasses import asdict

from vllm_accel.cli import measuring
from vllm_accel.tools.pasted import Command
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.serve_command import serve_command
from vllm_accel.tools.tune import ranking
from vllm_accel.tools.tune.ranking import Row
from vllm_accel.tools.tune.session import TunedMethod, Tuning

BAR_WIDTH = 40


def print_json(tuning: Tuning, methods: list[TunedMethod], server: Command) -> None:
    def flat(method: TunedMethod, row: Row) -> dict[str, object]:
        fields, config = asdict(row), method.space.speculative_config(row.setting) or {}
        draft = hidden(config.get("model", "")) or None
        return {"method": config.get("method"), "draft": draft} | fields.pop("setting") | fields

    first, best = methods[0], ranking.best(methods[0].rows)
    # The methods share their trials of plain decoding.
    rows = [(m, row) for m in methods for row in m.rows if m is first or row.setting.draft_length]
    report = {
        "best": best and flat(first, best),
        "command": best and _command(first, best, server),
        "trials": [flat(method, row) for method, row in rows],
        "ranking": [flat(method, method.leader) for method in methods if method.leader],
        "unfit": [{"label": hidden(k), "why": hidden(why)} for k, why in tuning.unfit.items()],
        "stored": first.stored,
        "tiles": tuning.tiles,
    }
    measuring.print_json(report)


def print_text(tuning: Tuning, methods: list[TunedMethod], server: Command) -> None:
    for tiles in tuning.tiles:
        outcome = tiles.get("failure") or f"{tiles['speed_up']:.2f}x as fast as the built-in tiles"
        print(f"Tiles for {tiles['layer']}: {outcome}.")
    for method in reversed(methods):
        label, context = hidden(method.space.label), method.space.input_len
        print(f"Decoded tokens a second for {label}, at {context} tokens of context:")
        if sound := [row for row in method.rows if not row.dropped]:
            rates = [f"{load} at once" for load in sound[0].speed_up]
            headings = ["Backend", "Draft length", "Acceptance length", *rates, "Speed-up"]
            measuring.console().print(measuring.table(headings, map(_cells, sound), words=2))
        print("\n".join([*_notes(method), ""]))
    for name, why in tuning.unfit.items():
        print(hidden(f"Left out {name}: {why}"))
    if tuning.logs.exists():
        print(f"The trials' logs are in {tuning.logs}")
    if len(methods) > 1:
        leaders = [
            (m.space.label, r.setting.drafting, _gain(r)) for m in methods if (r := m.leader)
        ]
        headings = ["Method", "Draft length", "Speed-up over no speculation"]
        measuring.console().print(measuring.table(headings, leaders, words=2), "")
    if best := ranking.best(methods[0].rows):
        print(_conclusion(methods[0], best), _command(methods[0], best, server), sep="\n")
    else:
        print("The target did not run correctly with any backend. The lines above say why.")


def _command(method: TunedMethod, best: Row, server: Command) -> str:
    config = method.space.speculative_config(best.setting)
    variables = dict(server.variables) | method.space.variables(best.setting)
    return serve_command(server.target, server.flags, config, variables, method.space.from_file)


def _cells(row: Row) -> list[str]:
    accepted = f"{row.acceptance_length:.2f}" if row.acceptance_length else ""
    rates = [f"{rate:,.0f}" for rate in row.tokens_per_second.values()]
    return [row.setting.backends, row.setting.drafting, accepted, *rates, _gain(row)]


def _gain(row: Row) -> str:
    return f"{row.score:.2f}x" + f" +/- {row.score * row.margin:.2f}" * bool(row.margin)


def _notes(method: TunedMethod) -> Iterator[str]:
    yield from (f"Dropped {row.setting}: {row.dropped}" for row in method.rows if row.dropped)
    if not (leader := method.leader):
        return
    if too_many := set(method.space.concurrencies) - set(leader.speed_up):
        yield f"Concurrency {min(too_many)} is left out, since the KV cache is too small for it."
    yield f"\nSpeed-up by concurrency with {leader.setting} (| marks no speculation):"
    scale = BAR_WIDTH / max(1, *leader.speed_up.values())
    for load, speed_up in leader.speed_up.items():
        bar = ("#" * round(speed_up * scale)).ljust(BAR_WIDTH)
        yield f"{load:>6}  {bar[: round(scale)]}|{bar[round(scale) :]}  {speed_up:.2f}x"
    if fixed := ranking.best(row for row in method.rows if row.break_even):
        length = f"{fixed.acceptance_length:.2f} tokens a step"
        yield f"\nWith draft length {fixed.setting.drafting}, the acceptance length is {length}."
        yield measuring.break_even(fixed.break_even.items())
    noise = "Nothing is stored, since noise could explain these timings. Try an idle machine."
    yield f"The result is stored in {method.stored}" if method.stored else noise


def _conclusion(method: TunedMethod, best: Row) -> str:
    if best.setting.draft_length:
        return f"This command gives {_gain(best)} the speed of no speculation:"
    if not (rows := [row for row in method.rows if row.speed_up and row.setting.draft_length]):
        return "No trial with speculation worked. `vllm-accel check` may say why. To serve without:"
    top = max(rows, key=lambda row: row.score)
    doubt = " That is within the noise: a quieter machine or more prompts may tell."
    verdict = f"Do not speculate: at best this draft gives {_gain(top)} the speed."
    return verdict if top.stands_out(top.margin) else verdict + doubt
