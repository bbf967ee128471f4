"""Keeps generated files true. `REGENERATE=1 pytest -k generated` rewrites them."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def assert_generated(path, text):
    """The file at `path`, from the project's root, holds `text`."""
    file = ROOT / path
    if os.environ.get("REGENERATE"):
        file.write_text(text)
    assert file.read_text() == text, f"{path} is stale: run REGENERATE=1 pytest -k generated"


def assert_generated_section(path, name, text):
    """The page holds `text` between `<!-- name -->` and `<!-- /name -->`."""
    assert_generated(path, with_section(ROOT / path, name, text))


def with_section(file, name, text):
    section = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    page, found = section.subn(lambda marks: marks[1] + text + marks[2], file.read_text())
    assert found == 1, f"{file} needs one section marked {name}"
    return page


def markdown_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
