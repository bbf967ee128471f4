"""Check every method, backend and kernel on this machine's card, and write a report."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from vllm_accel.cli import measuring
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.selftest.report import markdown

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_common_arguments(parser)
    add, report = parser.add_argument, "vllm-accel-selftest.md"
    add("--output", type=Path, default=report, help="the report's file (default: %(default)s)")
    add("--only", action="append", default=[], help="run only the cases whose names hold this text")
    add("--eager", action="store_true", help="run no case under graphs")
    add("--timeout", type=measuring.number, default=600, help="seconds for one case (default: 600)")


@measuring.needs_vllm
def run(arguments: argparse.Namespace) -> int:
    output = arguments.output.resolve()
    if (output.exists() and not output.is_file()) or not os.access(output.parent, os.W_OK):
        return measuring.fail(f"{output} cannot be written. Name another file in --output.", 2)

    from vllm_accel.tools.selftest.session import selftest

    logs, failed = Path(tempfile.mkdtemp(prefix="vllm-accel-selftest-")), False
    try:
        options = arguments.vllm_flags, arguments.eager, arguments.only, arguments.timeout
        facts, results = selftest(*options, logs)
        failed = any(case.result == "failed" for case in results)
    finally:
        if not failed:
            shutil.rmtree(logs)
    if arguments.json:
        measuring.print_json({"machine": facts, "cases": results})
    else:
        print(markdown(facts, results), end="")
    write_atomically(output, markdown(facts, results))
    kept = f" vLLM's logs, which name this machine, are in {logs}." if failed else ""
    print(f"The report is in {arguments.output}.{kept}", file=sys.stderr)
    return int(failed)
