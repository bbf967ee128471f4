"""Show the device, the installed versions against the pinned set, and each patch's state."""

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
    from vllm_accel.cli.main import COMMANDS
    from vllm_accel.tools.doctor.examine import examine

    print("Loading vLLM to see which patches apply...", file=sys.stderr)
    report = examine([command for command in COMMANDS if command != "doctor"], arguments.strict)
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
        (
            each.name,
            each.installed or "not found",
            " or ".join(each.pinned),
            "ok" if each.ok else "differs",
        )
        for each in report.components
    ]
    headings = ("Component", "Installed", "Pinned", "")
    console.print(measuring.table(headings, components, words=4), "")
    patches = [(each.name, each.state, each.reason) for each in report.patches]
    console.print(measuring.table(("Patch", "State", "Reason"), patches, words=3), "")
    lines = [*report.notes, *(report.problems or ["No problems found."])]
    if report.repair:
        lines.append(f"To repair: {report.repair}")
    console.print("\n".join(lines), soft_wrap=True)
