"""python -m tests.releases.table VERSION RESULT: stores one release's row, and publishes it."""

import json
import sys
from itertools import groupby
from pathlib import Path

from packaging.version import Version

from tests.support.generated import ROOT, markdown_table, with_section

FORMAT = 1
RESULTS, PAGE, SECTION = "tests/releases/results.json", "docs/releases.md", "releases"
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
    (root / PAGE).write_text(with_section(root / PAGE, SECTION, render(rows)))


def render(rows):
    results = [
        [version, row["torch"], row["transformers"]]
        + ["**fails**" if case in row["failures"] else "ok" for case in CASES]
        for version, row in rows.items()
    ]
    causes = [
        f"- {version}, {case}: `{cause.replace('`', '')}`\n"
        for version, row in rows.items()
        for case, cause in row["failures"].items()
    ]
    patches = sorted({name for row in rows.values() for name in row["applied"]})
    applied = [[f"`{name}`", _spans(rows, name)] for name in patches]
    parts = [
        markdown_table(["vLLM", "torch", "transformers", *CASES], results),
        "".join(causes),
        markdown_table(["Patch", "Applied on"], applied),
    ]
    return "\n".join(filter(None, parts))


def _spans(rows, patch):
    runs = groupby(rows, lambda version: patch in rows[version]["applied"])
    spans = [list(versions) for applied, versions in runs if applied]
    return ", ".join(" to ".join(dict.fromkeys([span[0], span[-1]])) for span in spans)


if __name__ == "__main__":
    record(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))
