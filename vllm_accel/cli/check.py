"""Say whether a model will serve, with which methods and how many requests, without a card."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_accel import settings
from vllm_accel.cli import measuring
from vllm_accel.findings import Refused
from vllm_accel.plan.device import Device
from vllm_accel.platforms import catalog
from vllm_accel.tools import pasted, variables
from vllm_accel.tools.redaction import hidden, variables_needed
from vllm_accel.tools.serve_command import UsageError

if TYPE_CHECKING:
    from vllm_accel.tools.check.report import Capacity, Memory, Report

TAKES_VLLM_FLAGS = True
QUIET = {"VLLM_LOGGING_LEVEL": "CRITICAL", "TRANSFORMERS_VERBOSITY": "error"}
LARGEST_MEMORY_GIB = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TARGET [--draft DRAFT] [options] [flags of `vllm serve`]\n"
        "       %(prog)s [options] [VARIABLE=VALUE ...] vllm serve ..."
    )
    parser.epilog = (
        "TARGET and DRAFT are each a folder, a hub name or a config.json. "
        "For a target alone, it lists the methods that the target can use."
    )
    parser.add_argument(
        "--draft", help="the draft model. For MTP or ngram, give --speculative-config"
    )
    parser.add_argument(
        "--device", metavar="NAME", help="a card, such as mi300x or 910b (default: this machine)"
    )
    parser.add_argument(
        "--device-memory", type=_gib, metavar="GIB", help="of one device (default: the card's)"
    )
    parser.add_argument(
        "--request-len",
        type=measuring.number,
        metavar="TOKENS",
        help="count the requests of this length that fit (default: --max-model-len)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("vllm"):
        print("check needs vLLM. In a clone of vllm-accel: pip install '.[host]'", file=sys.stderr)
        return 1
    exported = variables.of_this_machine(os.environ)
    os.environ.update(QUIET | os.environ)  # before vLLM is imported, and sets up its log
    with redirect_stdout(sys.stderr):
        from vllm_accel.tools.check.examine import examine
        from vllm_accel.tools.check.report import Question

    try:
        command = pasted.read(arguments.vllm_flags)
        device = _device(arguments.device) if arguments.device else None
        question = Question(arguments.draft, device, arguments.device_memory, arguments.request_len)
        print("Loading vLLM to build its config...", file=sys.stderr)
        with redirect_stdout(sys.stderr), warnings.catch_warnings():  # vLLM logs to stdout.
            warnings.simplefilter("ignore")
            report = examine(command, question, exported)
    except (catalog.UnknownDevice, UsageError, settings.SettingError, Refused) as error:
        print(f"vllm-accel check: error: {hidden(str(error))}", file=sys.stderr)
        return 2
    print(json.dumps(report.as_json(), indent=2) if arguments.json else "\n".join(_lines(report)))
    return 1 if report.problems else 0


def _lines(report: "Report") -> Iterator[str]:
    from vllm_accel.plan import render

    yield from render.lines(report.plan)
    if report.memory:
        yield f"Memory:      {_memory(report.memory)}"
    if report.capacity:
        yield from _capacity(report.capacity)
    if report.methods:
        head = {True: "yes", False: "no", None: "not known without its tensors' names"}
        yield f"MTP head:    {head[report.mtp_head]}"
    for place, offer in enumerate(report.methods):
        backend = f", with the target on {offer.backend}" if offer.backend else ""
        verdict = f"yes{backend}" if offer.usable else "no"
        yield f"{'' if place else 'Methods:':13}{offer.method}: {verdict}. {offer.reason}"
    yield ""
    yield from (f"Note: {note}" for note in report.notes)
    yield from (f"Not checked: {subject}." for subject in report.unchecked)
    yield from (f"Problem: {problem}" for problem in report.problems)
    if not report.problems:
        verdict = f"No problems found{' in what was checked' * bool(report.unchecked)}."
    elif report.remedies and len(report.problems) == 1:
        verdict = f"\nWith {' '.join(report.remedies[0])} it fits."
    else:
        return
    if needed := ", ".join(variables_needed(report.command)):
        verdict += f" Values that may be secret are not printed, so export {needed} first."
    yield f"{verdict} To serve:\n{report.command}"


def _memory(memory: "Memory") -> str:
    available = f", of {memory.available_gib} GiB available" if memory.available_gib else ""
    return (
        f"{memory.weights_gib} GiB of weights + {memory.kv_cache_gib} GiB of KV cache for "
        f"{memory.tokens:,} tokens + {memory.reserve_gib} GiB in reserve on each device{available} "
        f"(an estimate from the {memory.basis})"
    )


def _capacity(capacity: "Capacity") -> Iterator[str]:
    state = f", each with {capacity.state_mib:,} MiB of recurrent state" * bool(capacity.state_mib)
    scope = f" on each of {capacity.replicas} data-parallel ranks" * (capacity.replicas > 1)
    yield (
        f"Capacity:    {capacity.kv_cache_tokens:,} tokens of KV cache{scope}: "
        f"{capacity.requests:,} requests of {capacity.request_tokens:,} tokens at once{state}"
    )
    if (plain := capacity.kv_cache_tokens_without_draft) > capacity.kv_cache_tokens:
        yield (
            f"{'':13}Speculation takes {1 - capacity.kv_cache_tokens / plain:.0%} of it. Without "
            f"speculation: {plain:,} tokens and {capacity.requests_without_draft:,} requests."
        )


def _device(name: str) -> Device:
    """Find a card, and call it by the name that was given."""
    device = catalog.find(name)
    known_names = (known for known in (device.name, device.arch) if known.lower() in name.lower())
    return replace(device, name=next(known_names, name.strip()))


def _gib(text: str) -> float:
    try:
        size = float(text.strip().lower().removesuffix("b").removesuffix("i").removesuffix("g"))
    except ValueError:
        size = 0
    if not 0 < size <= LARGEST_MEMORY_GIB:
        raise argparse.ArgumentTypeError("takes a size in GiB, such as 64")
    return size
