import json
import shutil
import subprocess

import pytest

from tests.releases import table
from tests.support.generated import ROOT, assert_generated_section
from vllm_accel.releases import LINES, TESTED_RELEASES, is_tested

PASSING = {"torch": "2.0", "transformers": "5.0", "applied": ["a-patch"], "failures": {}}


@pytest.fixture
def root(tmp_path):
    for name in (table.RESULTS, table.TESTED, table.PAGE):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def test_generated_table():
    assert_generated_section(table.PAGE, table.SECTION, table.render(table.load()))


def test_each_line_has_a_row():
    assert {f"{line}.0" for line in LINES} <= table.load().keys()


def test_a_run_changes_only_its_row_and_publishes_the_cause(root):
    failing = PASSING | {"failures": {"MLA": "KeyError: 'gate'"}}
    table.record("0.30.0", failing, root)
    assert table.load(root) == table.load() | {"0.30.0": failing}
    page = (root / table.PAGE).read_text()
    assert "0.29.0, 0.31.0" in " ".join(page.split())
    assert "- 0.30.0 fails the case MLA: `KeyError: 'gate'`" in page


def test_a_release_counts_as_tested_exactly_when_it_passes(root):
    passing = [release for release, row in table.load().items() if not row["failures"]]
    assert TESTED_RELEASES.read_text().split() == passing
    assert all(map(is_tested, ["0.30.0", "0.19.0+rocm721"]))
    assert not any(map(is_tested, ["0.99.0", "0.30.1", "0.30.0rc1", "0.3", "dev"]))
    table.record("0.30.0", PASSING | {"failures": {"MLA": "KeyError"}}, root)
    assert set(passing) - set((root / table.TESTED).read_text().split()) == {"0.30.0"}


def test_rows_are_in_order_of_release(root):
    table.record("0.100.0", PASSING, root)
    assert list(table.load(root))[-1] == "0.100.0"


def test_results_of_another_format_are_refused(root):
    (root / table.RESULTS).write_text(json.dumps({"format": 2, "releases": {}}))
    with pytest.raises(ValueError, match="has format 2"):
        table.record("0.30.0", PASSING, root)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.30", "latest", "0.30.99"])
def test_a_version_that_is_no_release_is_refused(version):
    ended = subprocess.run([ROOT / "dev", "releases", version], capture_output=True, text=True)
    assert ended.returncode == 1
    assert f"{version} is no release of vLLM" in ended.stderr
