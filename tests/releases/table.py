"""python -m tests.releases.table VERSION RESULT: stores one release's row, and publishes it."""

import json
import sys
import textwrap
from pathlib import Path

from packaging.version import Version

from tests.support.generated import ROOT, with_section

FORMAT = 1
RESULTS, PAGE, SECTION = "tests/releases/results.json", "docs/status.md", "releases"
TESTED = "vllm_accel/tested_releases.txt"
CASES = ("doctor", "patches", "host", "mi300x", "910b", "Llama", "MLA", "GPT-2", "serve")


def load(root=ROOT):
    stored = json.loads((root / RESULTS).read_text())
    if stored["format"] != FORMAT:
        raise ValueError(f"{RESULTS} has format {stored['format']}, and this reads only {FORMAT}.")
    return stored["releases"]


def record(version, row, root=ROOT):
    rows = load(root) | {version: row}
    rows = {each: rows[each] for each in sorted(rows, key=Version)}
    lines = ",\n".join(f'  "{each}": {json.dumps(row)}' for each, row in rows.items())
    (root / RESULTS).write_text(f'{{"format": {FORMAT}, "releases": {{\n{lines}\n}}}}\n')
    passing = "".join(f"{release}\n" for release, row in rows.items() if not row["failures"])
    (root / TESTED).write_text(passing)
    (root / PAGE).write_text(with_section(root / PAGE, SECTION, render(rows)))


def render(rows):
    """Name the releases that pass every case, and give the cause of each failure."""
    passing = ", ".join(version for version, row in rows.items() if not row["failures"])
    failures = [
        f"- {version} fails the case {case}: `{cause.replace('`', '')}`\n"
        for version, row in rows.items()
        for case, cause in row["failures"].items()
    ]
    sentence = textwrap.fill(f"These releases pass every case: {passing}.", 110) + "\n"
    return "\n".join(filter(None, [sentence, "".join(failures)]))


if __name__ == "__main__":
    record(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
