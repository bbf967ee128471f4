"""Show the device, the installed versions against the pinned set, and each patch's state."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.table import Table

    from vllm_accel.tools.doctor.examine import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from vllm_accel.tools.doctor.examine import examine

    print("Loading vLLM to see which patches apply...", file=sys.stderr)
    report = examine()
    if arguments.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _print(report)
    return 1 if report.problems else 0


def _print(report: "Report") -> None:
    from rich.console import Console

    # Versions and error messages are other people's text, and never markup.
    console = Console(markup=False, emoji=False, highlight=False)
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
    console.print(_table(("Component", "Installed", "Pinned", ""), components), "")
    patches = [(each.name, each.state, each.reason) for each in report.patches]
    console.print(_table(("Patch", "State", "Reason"), patches), "")
    lines = [*report.notes, *(report.problems or ["No problems found."])]
    if report.repair:
        lines.append(f"To repair: {report.repair}")
    console.print("\n".join(lines), soft_wrap=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == headings[0])
    for row in rows:
        table.add_row(*row)
    return table
