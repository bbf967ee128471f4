"""List the results that tune has stored, and say why a server would or would not use each."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_accel import settings
from vllm_accel.cli import measuring
from vllm_accel.cli.check import QUIET
from vllm_accel.findings import Refused
from vllm_accel.tools import pasted, variables
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm_accel.tools.tune.listing import Listed

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] [TARGET [--draft DRAFT] [flags] | vllm serve ...]"
    parser.epilog = "Given a server, as for `check`, it exits with 1 if no result is for it."
    parser.add_argument("--draft", help="the server's draft")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("vllm"):
        return measuring.fail("results needs vLLM, whose version decides what is stale.", 1)
    os.environ.update(QUIET | os.environ)
    try:
        command = pasted.read(arguments.vllm_flags) if arguments.vllm_flags else None
        os.environ.update(variables.of_this_machine(command.variables) if command else {})
        with redirect_stdout(sys.stderr):  # vLLM logs there
            from vllm_accel.plan.tuned import folder
            from vllm_accel.tools.tune import listing

            server = listing.key_of(command, arguments.draft) if command else None
            found = list(listing.listed(folder(), server))
    except (UsageError, settings.SettingError, Refused) as error:
        return measuring.fail(error, 2)
    if arguments.json:
        print(json.dumps({"folder": str(folder()), "results": list(map(asdict, found))}, indent=2))
    else:
        none = f"There are no results in {folder()}. `vllm-accel tune` stores them."
        text = "\n\n".join("\n".join(_lines(each)) for each in found) or none
        measuring.console().print(text, soft_wrap=True)
    return 1 if server and not any(each.used for each in found) else 0


def _lines(listed: "Listed") -> Iterator[str]:
    yield listed.file
    if result := listed.result:
        setup = dict(result.key.setup)
        yield f"  Measured:  {result.about or setup.get('method', 'eagle3')}"
        yield f"  On:        {setup.pop('device', None)}, {listed.written}"
        for model in ("target", "draft"):
            if isinstance(shape := setup.pop(model, None), dict):
                yield f"  {model.title() + ':':11}{_pairs(shape)}"
        yield f"  Setup:     {_pairs(setup)}"
        yield f"  Versions:  {_pairs(result.key.versions)}"
        for each in result.winners:
            needed = ", ".join(f"{length:.2f} at {n}" for n, length in each.break_even)
            backends = " + ".join(filter(None, (each.backend, each.draft_backend)))
            yield (
                f"  Length {each.draft_length}:".ljust(13)
                + f"{backends or 'the backends of the rules'}; breaks even at {needed} at once"
            )
    yield f"  {'Used:' if listed.used else 'Not used:':11}{listed.why}"


def _pairs(fields: dict[str, object] | dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items() if value)
