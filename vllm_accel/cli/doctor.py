"""Check this installation: the device, the versions, the patches, and a trial of start-up."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

from vllm_accel.cli import measuring

if TYPE_CHECKING:
    from vllm_accel.tools.doctor.examine import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--strict", action="store_true", help="fail unless this is a tested set, as in an image"
    )


def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.tools.doctor.examine import examine

    print("Loading vLLM to try its start-up...", file=sys.stderr)
    report = examine(arguments.strict)
    if arguments.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print(report)
    return 1 if report.problems else 0


def _print(report: "Report") -> None:
    console = measuring.console()
    console.print(f"Device: {report.device or 'no Ascend or AMD card found'}")
    console.print(f"Pinned set: {report.pinned_set}\n")
    components = [
        (c.name, c.installed or "not found", " or ".join(c.pinned), "ok" if c.ok else "differs")
        for c in report.components
    ]
    headings = ("Component", "Installed", "Pinned", "")
    console.print(measuring.table(headings, components, words=4), "")
    patches = [(patch.name, patch.state, patch.reason) for patch in report.patches]
    console.print(measuring.table(("Patch", "State", "Reason"), patches, words=3), "")
    lines = [f"Note: {note}" for note in report.notes]
    lines += [f"Problem: {problem}" for problem in report.problems] or ["No problems found."]
    if report.repair:
        lines.append(f"To repair: {report.repair}")
    console.print("\n".join(lines), soft_wrap=True)
