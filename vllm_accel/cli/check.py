"""Say whether a target will serve with a draft or a method, without a card or the weights."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.util import find_spec

from vllm_accel import settings
from vllm_accel.findings import Refused
from vllm_accel.platforms import catalog
from vllm_accel.tools import serve_command
from vllm_accel.tools.check.report import Memory, Report

TAKES_VLLM_FLAGS = True
_QUIET = {"VLLM_LOGGING_LEVEL": "CRITICAL", "TRANSFORMERS_VERBOSITY": "error"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TARGET [--draft DRAFT] [--device NAME] [--json] [flags of `vllm serve`]"
    )
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or a hub name")
    parser.add_argument(
        "--draft",
        help="its draft: a folder or a hub name. For MTP or ngram, give --speculative-config",
    )
    parser.add_argument(
        "--device", metavar="NAME", help="a card, such as mi300x or 910b (default: this machine)"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.tools.check.examine import examine

    if not find_spec("vllm"):
        print("check needs vLLM. In a clone of vllm-accel: pip install '.[host]'", file=sys.stderr)
        return 1
    variables = serve_command.user_variables(os.environ)
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    try:
        device = catalog.find(arguments.device) if arguments.device else None
        print("Loading vLLM to build its config...", file=sys.stderr)
        with redirect_stdout(sys.stderr):  # vLLM logs there
            report = examine(
                arguments.target, arguments.draft, device, arguments.vllm_flags, variables
            )
    except (
        catalog.UnknownDevice,
        serve_command.UsageError,
        settings.SettingError,
        Refused,
    ) as error:
        print(f"vllm-accel check: error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report.as_json(), indent=2) if arguments.json else "\n".join(_lines(report)))
    return 1 if report.problems else 0


def _lines(report: Report) -> Iterator[str]:
    yield from report.plan.lines(passed_over=True)
    if report.memory:
        yield f"Memory:      {_memory(report.memory)}"
    yield ""
    yield from (f"Note: {note}" for note in report.notes)
    yield from (f"Problem: {problem}" for problem in report.problems)
    yield "\nOnce that is put right:" if report.problems else "No problems found. To serve:"
    yield report.command


def _memory(memory: Memory) -> str:
    available = f", of {memory.available_gib}" if memory.available_gib else ""
    return (
        f"{memory.weights_gib} GiB of weights + {memory.kv_cache_gib} of KV cache for "
        f"{memory.tokens:,} tokens + {memory.reserve_gib} in reserve{available} on each device "
        f"(an estimate from the {memory.basis})"
    )
