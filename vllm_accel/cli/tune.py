"""Time methods, backends and draft lengths on this machine, and print the best command."""

import argparse
import json
import os
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_accel.cli import measuring

if TYPE_CHECKING:
    from vllm_accel.tools.prompts import Prompt
    from vllm_accel.tools.tune.ranking import Row
    from vllm_accel.tools.tune.records import Unfit
    from vllm_accel.tools.tune.session import Tuning

TAKES_VLLM_FLAGS = True
BAR_WIDTH = 40
MOST_TURNS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    parser.add_argument(
        "--draft",
        action="append",
        default=[],
        help="a draft of any method: a folder or a hub name. Repeat it to compare several",
    )
    parser.add_argument(
        "--methods",
        type=_names,
        metavar="NAME,...",
        help="methods that need no draft, such as mtp,ngram, or none (default: mtp if the target "
        "has a head, and ngram unless one draft is all there is)",
    )
    parser.add_argument(
        "--draft-lengths",
        type=_numbers,
        metavar="K,K,...",
        help="values of num_speculative_tokens to time, beside none "
        "(default: 1,2,3,5; for a block draft 3, 7 and its own)",
    )
    parser.add_argument(
        "--concurrency",
        type=_numbers,
        metavar="N,N,...",
        help="numbers of requests at once (default: 1,4,16,64; on a CPU 1,4,16)",
    )
    parser.add_argument(
        "--input-len",
        type=measuring.number,
        metavar="TOKENS",
        help="the context at which steps are timed (default: 2048; on a CPU 128)",
    )
    parser.add_argument(
        "--temperature",
        type=_temperature,
        help="to sample at (default: each prompt's own in the file, or else 0)",
    )
    parser.add_argument(
        "--turns",
        type=measuring.number,
        default=MOST_TURNS,
        metavar="N",
        help=f"the most turns of each conversation in the file to answer (default: {MOST_TURNS})",
    )
    parser.add_argument(
        "--no-tiles", action="store_true", help="do not sweep our kernels' tiles on an AMD card"
    )
    parser.add_argument(
        "--timeout",
        type=measuring.number,
        default=3600,
        metavar="SECONDS",
        help="for one trial, the engine's start included (default: 3600)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("vllm"):
        return measuring.fail("vLLM is not installed. `vllm-accel doctor` says what to install.", 1)
    from vllm_accel import settings
    from vllm_accel.tools.processes import ProcessFailure
    from vllm_accel.tools.prompt_files import PromptFileError
    from vllm_accel.tools.serve_command import UsageError, serve_command
    from vllm_accel.tools.tune.journal import AlreadyRunning
    from vllm_accel.tools.tune.records import Task
    from vllm_accel.tools.tune.session import tune
    from vllm_accel.tools.variables import of_this_machine

    variables, flags = of_this_machine(os.environ), tuple(arguments.vllm_flags)
    sizes = arguments.draft_lengths, arguments.concurrency, arguments.input_len
    drafts = tuple(dict.fromkeys(arguments.draft))
    try:
        prompts = tuple(_as_asked(each, arguments) for each in measuring.prompts(arguments))
        task = Task(
            arguments.target,
            drafts,
            flags,
            prompts,
            *sizes,
            arguments.methods,
            not arguments.no_tiles,
        )
        with measuring.progress_bar(counted=True) as show:
            tunings, unfit, swept = tune(task, variables, arguments.timeout, show)
    except (UsageError, PromptFileError) as error:
        return measuring.fail(error, 2)
    except AlreadyRunning as error:
        return measuring.fail(error, 1)
    except ProcessFailure as error:
        return measuring.fail(f"vLLM cannot be configured: {error}", 1)
    except OSError as error:
        way_out = f"Name another folder in {settings.TUNING_DIR.name}."
        return measuring.fail(f"{error.filename} cannot be written: {error.strerror}. {way_out}", 1)
    except KeyboardInterrupt:
        return measuring.fail("Interrupted. The same command resumes from this trial.", 130)

    command, tuning = None, tunings[0]
    if tuning.best:
        candidates, setting = tuning.candidates, tuning.best.setting
        variables |= candidates.variables(setting)
        speculative = candidates.speculative_config(setting)
        command = serve_command(task.target, flags, speculative, variables, candidates.from_file)
    if arguments.json:
        tiles = {"tiles": [asdict(each) for each in swept]}
        print(json.dumps(_as_json(tunings, unfit, command) | tiles, indent=2))
    else:
        for each in swept:
            found = each.failure or f"{each.speed_up:.2f}x the usual ones, in {each.stored}"
            measuring.console().print(f"Tiles for {each.heads}: {found}", soft_wrap=True)
        _print(tunings, unfit, command)
    # Without one working trial of the draft, "do not speculate" is no measurement.
    return 0 if tuning.leader else 1


def _as_asked(prompt: "Prompt", arguments: argparse.Namespace) -> "Prompt":
    temperature = prompt.temperature if arguments.temperature is None else arguments.temperature
    return replace(prompt, later=prompt.later[: arguments.turns - 1], temperature=temperature)


def _as_json(
    tunings: list["Tuning"], unfit: list["Unfit"], command: str | None
) -> dict[str, object]:
    def flat(tuning: "Tuning", row: "Row | None") -> dict[str, object] | None:
        if row is None:
            return None
        fields, config = asdict(row), tuning.candidates.speculative_config(row.setting) or {}
        method = {"method": config.get("method"), "draft": config.get("model")}
        return method | fields.pop("setting") | fields

    first = tunings[0]
    return {
        "best": flat(first, first.best),
        "command": command,
        "trials": [
            flat(each, row)
            for each in tunings
            for row in each.rows
            if each is first or row.setting.draft_length
        ],
        "ranking": [flat(each, each.leader) for each in tunings if each.leader],
        "unfit": [asdict(each) for each in unfit],
        "stored": str(first.stored) if first.stored else None,
    }


def _print(tunings: list["Tuning"], unfit: list["Unfit"], command: str | None) -> None:
    console, several = measuring.console(), len(tunings) + len(unfit) > 1
    for tuning in reversed(tunings):
        if several:
            console.print(f"{tuning.candidates.label}\n", soft_wrap=True)
        _print_method(tuning)
    if several:
        scores = [
            (
                each.leader.score,
                each.candidates.label,
                each.leader.setting.drafting,
                _gain(each.leader),
            )
            for each in tunings
            if each.leader
        ]
        scores.insert(
            sum(score > 1 for score, *_ in scores), (1.0, "no speculation", "none", "1.00x")
        )
        rows = [cells for _, *cells in scores]
        console.print(measuring.table(["Method", "Draft length", "Speed-up"], rows, words=2))
        console.print("".join(f"Left out {x.label}: {x.why}\n" for x in unfit), soft_wrap=True)
    lines = [_conclusion(tunings[0]), *filter(None, [command])]
    console.print("\n".join(lines), soft_wrap=True)


def _print_method(tuning: "Tuning") -> None:
    from vllm_accel.tools.tune import ranking

    console, best = measuring.console(), tuning.best
    if best:
        console.print(
            f"Decoded tokens a second, at {tuning.candidates.input_len} tokens of context:"
        )
        headings = ["Backend", "Draft length", "Acceptance length"]
        headings += [f"{n} at once" for n in best.speed_up] + ["Speed-up"]
        rows = [_cells(row) for row in tuning.rows if not row.dropped]
        console.print(measuring.table(headings, rows, words=2))
    lines = [
        f"Dropped {row.setting.backends}, draft length {row.setting.drafting}: {row.dropped}"
        for row in tuning.rows
        if row.dropped
    ]
    lines += [f"The trials' logs are in {tuning.logs}"] if lines else []
    if best and (left_out := sorted(set(tuning.candidates.concurrencies) - set(best.speed_up))):
        lines.append(f"The KV cache does not hold {left_out[0]} such requests at once.")
    speculating = [row for row in tuning.rows if row.setting.draft_length]
    lines += ["", *_chart(tuning.leader)] if tuning.leader else []
    if fixed := ranking.best(row for row in speculating if row.break_even):
        needed = ", ".join(f"{length:.2f} at {n}" for n, length in fixed.break_even.items())
        lines.append(
            f"\nWith draft length {fixed.setting.drafting}, speculation breaks even at an "
            f"acceptance length of {needed} at once. This draft has {fixed.acceptance_length:.2f}."
        )
    if tuning.stored:
        lines.append(f"Stored in {tuning.stored}")
    elif tuning.leader:
        lines.append("Nothing is stored, since no result stands clear of the noise.")
    console.print("\n".join([*lines, ""]), soft_wrap=True)


def _cells(row: "Row") -> list[str]:
    accepted = f"{row.acceptance_length:.2f}" if row.acceptance_length else ""
    rates = [f"{rate:,.0f}" for rate in row.tokens_per_second.values()]
    return [row.setting.backends, row.setting.drafting, accepted, *rates, _gain(row)]


def _gain(row: "Row") -> str:
    return f"{row.score:.2f}x" + f" +/- {row.score * row.margin:.2f}" * bool(row.margin)


def _chart(row: "Row") -> list[str]:
    """In ASCII, which every terminal and log can show."""
    scale = BAR_WIDTH / max(1, *row.speed_up.values())
    even = round(scale)
    lines = [
        f"Speed-up by concurrency, with {row.setting.backends} and draft length "
        f"{row.setting.drafting} (| is no speculation):"
    ]
    for concurrency, speed_up in row.speed_up.items():
        bar = ("#" * round(speed_up * scale)).ljust(BAR_WIDTH)
        lines.append(f"{concurrency:>6}  {bar[:even]}|{bar[even:]}  {speed_up:.2f}x")
    return lines


def _conclusion(tuning: "Tuning") -> str:
    best, leader = tuning.best, tuning.leader
    if best is None:
        return "The target did not run with any backend."
    if leader is None:
        return "No trial with the draft worked. `vllm-accel check` may say why. Without it:"
    if best.setting.draft_length:
        return f"The best setting gives {_gain(best)} the speed of no speculation:"
    top = max(
        (r for r in tuning.rows if r.speed_up and r.setting.draft_length), key=lambda r: r.score
    )
    if top.stands_out(top.margin):
        return f"Do not speculate: at best this draft gives {_gain(top)} the speed."
    return (
        f"Do not speculate on this evidence: at best this draft gives {_gain(top)} the speed, "
        "which is within the noise. A quieter machine or more prompts may tell."
    )


def _names(text: str) -> tuple[str, ...]:
    names = text.lower().replace(",", " ").split()
    return tuple(dict.fromkeys(each for each in names if each != "none"))


def _temperature(text: str) -> float:
    from vllm_accel.tools import prompts

    try:
        return prompts.temperature(text)
    except ValueError:
        hottest = f"{prompts.HOTTEST:g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {hottest}") from None


def _numbers(text: str) -> tuple[int, ...]:
    """No speculation is always timed, so a 0 among the draft lengths asks for nothing more."""
    items = [each for each in text.replace(",", " ").split() if each != "0"]
    return tuple(sorted({measuring.number(each) for each in items or [text]}))
