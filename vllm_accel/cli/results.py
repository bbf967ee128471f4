"""List the results that tune has stored, and say why a server would or would not use each."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from vllm_accel.cli import measuring
from vllm_accel.cli.check import QUIET
from vllm_accel.tools import serve_command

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
        print(
            json.dumps(
                {"folder": str(tuned.folder()), "results": list(map(asdict, files))}, indent=2
            )
        )
    elif not files:
        print(f"There are no results in {tuned.folder()}. `vllm-accel tune` stores them.")
    for listed in () if arguments.json else files:
        print(f"{listed.file}, written {listed.written}")
        if result := listed.result:
            setup = listing.flattened(result.key.setup) | result.key.versions
            print(f"  Models:   {result.about or 'not recorded'}")
            print(
                "  Setup:   ",
                ", ".join(f"{name} {value}" for name, value in setup.items() if value),
            )
            for winner in result.winners:
                target, draft = (n or "the default" for n in (winner.backend, winner.draft_backend))
                print(f"  Draft length {winner.draft_length}: the fastest backend was {target} for")
                print(f"    the target and {draft} for the draft.")
                print(f"    {measuring.break_even(winner.break_even)}")
        print(f"  {'Used:' if listed.used else 'Not used:':10}{listed.why}\n")
    return 1 if server and not any(listed.used for listed in files) else 0
