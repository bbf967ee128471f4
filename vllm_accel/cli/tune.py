"""Time methods, backends and draft lengths on this machine, and print the best command."""

import argparse
import os
from contextlib import suppress
from dataclasses import replace

from vllm_accel import settings
from vllm_accel.cli import measuring
from vllm_accel.cli.measuring import number
from vllm_accel.tools import prompts, serve_command, variables
from vllm_accel.tools.processes import ProcessFailure

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_common_arguments(parser, with_prompts=True)
    add = parser.add_argument
    add("--draft", action="append", default=[], help="a folder or a hub name; repeat it to compare")
    add("--methods", type=_names, help="those that need no draft, such as mtp,ngram, or none")
    add("--draft-lengths", type=_numbers, help="speculative tokens to try (default: 1,2,3,5)")
    add("--concurrency", type=_numbers, help="requests a rank (default: 1,4,16,64; CPU: 1,4,16)")
    add("--input-len", type=number, help="tokens of context to time at (default: 2048; CPU: 128)")
    add("--temperature", type=_temperature, help="to sample at (default: each prompt's own, or 0)")
    add("--turns", type=number, default=8, help="most turns of a chat to answer (default: 8)")
    add("--no-tiles", action="store_true", help="do not tune our kernels' tiles on an AMD card")
    add("--timeout", type=number, default=3600, help="seconds for one trial (default: 3600)")


@measuring.needs_vllm
def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.cli import tune_report
    from vllm_accel.tools.tune.records import Task
    from vllm_accel.tools.tune.session import Tuning

    exported, chats = variables.of_this_machine(os.environ), measuring.prompts(arguments.prompts)
    server = serve_command.read(arguments.vllm_flags)
    server = replace(server, variables=exported | server.variables)
    given = {} if arguments.temperature is None else {"temperature": arguments.temperature}
    chats = tuple(replace(chat, later=chat.later[: arguments.turns - 1], **given) for chat in chats)
    drafts = tuple(dict.fromkeys(arguments.draft))
    sizes = arguments.draft_lengths, arguments.concurrency, arguments.input_len
    task = Task(str(server.target), drafts, server.flags, chats, *sizes, arguments.methods)
    try:
        tuning = Tuning(task, server.variables, arguments.timeout)
        methods = tuning.run(with_tiles=not arguments.no_tiles)
    except ProcessFailure as error:
        return measuring.fail(f"vLLM cannot be configured: {error}", 1)
    except BlockingIOError:
        return measuring.fail("The same command is already running. Wait for it to finish.", 1)
    except OSError as error:
        way_out = f"Name another folder in {settings.TUNING_DIR.name}."
        return measuring.fail(f"{error.filename} cannot be written: {error.strerror}. {way_out}", 1)
    except KeyboardInterrupt:
        return measuring.fail("Interrupted. Run the same command to resume from this trial.", 130)
    (tune_report.print_json if arguments.json else tune_report.print_text)(tuning, methods, server)
    # Without one working trial of the draft, "do not speculate" is no measurement.
    return 0 if any(row.break_even for rows in methods.values() for row in rows) else 1


def _names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(w for w in text.lower().replace(",", " ").split() if w != "none"))


def _temperature(text: str) -> float:
    with suppress(ValueError):
        return prompts.temperature(text)
    raise argparse.ArgumentTypeError(f"it takes a number from 0 to {prompts.HOTTEST:g}")


def _numbers(text: str) -> tuple[int, ...]:
    """Parse a list. Plain decoding is always timed, so a draft length of 0 adds nothing."""
    words = [word for word in text.replace(",", " ").split() if word != "0"]
    return tuple(sorted(set(map(number, words or [text]))))
