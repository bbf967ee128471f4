"""List the results that tune has stored, and say why a server would or would not use each."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from vllm_accel.cli import measuring
from vllm_accel.cli.check import QUIET
from vllm_accel.tools import serve_command

if TYPE_CHECKING:
    from vllm_accel.tools.tune.listing import Listed

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_common_arguments(parser)
    parser.usage = "%(prog)s [--json] [TARGET [--draft DRAFT] [flags] | vllm serve ...]"
    parser.epilog = "Given a server, as for `check`, it exits with 1 if no result is for it."
    parser.add_argument("--draft", help="the server's draft")


@measuring.needs_vllm
def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.plan import tuned
    from vllm_accel.tools.tune import listing

    os.environ.update(QUIET | os.environ)
    with redirect_stdout(sys.stderr):  # vLLM logs there.
        words = arguments.vllm_flags
        server = listing.key_of(serve_command.read(words), arguments.draft) if words else None
        files = [listing.examine(path, server) for path in sorted(tuned.folder().glob("*.json"))]
    if arguments.json:
        measuring.print_json({"folder": tuned.folder(), "results": files})
    else:
        none = f"There are no results in {tuned.folder()}. `vllm-accel tune` stores them."
        print("\n\n".join("\n".join(_lines(listed)) for listed in files) or none)
    return 1 if server and not any(listed.used for listed in files) else 0


def _lines(listed: "Listed") -> Iterator[str]:
    yield f"{listed.file}, written {listed.written}"
    if result := listed.result:
        setup = result.key.fields() | result.key.versions | {"data_parallel": None}
        yield f"  Models:   {result.about or 'not recorded'}"
        yield f"  Verdict:  {result.conclusion or 'not recorded'}"
        yield f"  Setup:    {', '.join(f'{k} {value}' for k, value in setup.items() if value)}"
        for winner in result.winners:
            target, draft = winner.backend or "the default", winner.draft_backend or "the default"
            yield f"  With draft length {winner.draft_length}:"
            yield f"    The fastest backend was {target} for the target, and {draft} for the draft."
            yield f"    {measuring.break_even(winner.break_even)}"
    yield f"  {'Used:' if listed.used else 'Not used:':10}{listed.why}"
