"""The manual is up to date and short, and whatever points into it leads somewhere."""

import re

import pytest

from tests.package import manual
from tests.package.findings import MEANINGS
from tests.support.generated import ROOT, assert_generated_section

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
WORD_LIMIT = 19_000


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (bool(anchor) and anchor not in anchors(target))


@pytest.mark.parametrize("name", manual.SECTIONS)
def test_generated_section(name):
    page, render = manual.SECTIONS[name]
    assert_generated_section(page, name, render())


def test_each_finding_id_has_a_meaning():
    source = "".join(file.read_text() for file in (ROOT / "vllm_accel").rglob("*.py"))
    ids = re.findall(r'\b(?:refusal|warning|note|unread)\(\s*"([a-z0-9]+(?:-[a-z0-9]+)+)",', source)
    assert len(ids) > 50
    assert set(ids) - set(MEANINGS) == set()
    assert [name for name in MEANINGS if f'"{name}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if is_broken(link, page)] == []


def test_each_page_that_the_source_names_exists():
    files = [ROOT / "noxfile.py", ROOT / "deploy/alerts.yml"]
    for folder in ("vllm_accel", "patches", "recipes", "benchmarks"):
        files += (ROOT / folder).rglob("*.py")
    source = "\n".join(file.read_text() for file in files)
    links = set(re.findall(r"(?<!/)docs/\w+\.md(?:#[\w-]+)?", source))
    assert links
    assert [link for link in links if is_broken(link, ROOT / "README.md")] == []
    assert re.findall(r"\]\(\w+\.md[^)]*\)", source) == [], "Messages hold no Markdown."


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= WORD_LIMIT
