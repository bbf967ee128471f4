"""Check every method, backend and kernel on this machine's card, and write a report."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from vllm_accel.cli import measuring
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.serve_command import UsageError

TAKES_VLLM_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs no network and no model. Any other flag goes to vLLM."
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("vllm-accel-selftest.md"),
        metavar="FILE",
        help="for the report, in Markdown (default: %(default)s)",
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="run the cases whose names hold this text. It may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--eager", action="store_true", help="run no case under graphs")
    parser.add_argument(
        "--timeout",
        type=measuring.number,
        default=600,
        metavar="SECONDS",
        help="for one case (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output.resolve()
    if not find_spec("vllm"):
        return measuring.fail("vLLM is not installed. `vllm-accel doctor` says what to install.", 1)
    if (output.exists() and not output.is_file()) or not os.access(output.parent, os.W_OK):
        return measuring.fail(f"{output} cannot be written. Name another file in --output.", 2)

    from vllm_accel.tools.selftest.report import Status, as_json, markdown
    from vllm_accel.tools.selftest.session import Selftest

    logs = Path(tempfile.mkdtemp(prefix="vllm-accel-selftest-"))
    test = Selftest(arguments.vllm_flags, arguments.eager, arguments.only, arguments.timeout, logs)
    failed = False
    try:
        with measuring.progress_bar(counted=True) as show:
            facts, rows = test.run(show)
        failed = any(row.status is Status.FAILED for row in rows)
    except UsageError as error:
        return measuring.fail(error, 2)
    finally:
        if not failed:
            shutil.rmtree(logs)
    report = markdown(facts, rows)
    print(json.dumps(as_json(facts, rows), indent=2) if arguments.json else report.rstrip())
    write_atomically(output, report)
    kept = f" vLLM's logs, which name this machine, are in {logs}." if failed else ""
    print(f"The report is in {arguments.output}.{kept}", file=sys.stderr)
    return int(failed)
