import json
import shutil
import subprocess

import pytest

from tests.releases import table
from tests.support.generated import ROOT, assert_generated_section
from vllm_accel.releases import LINES

PASSING = {"torch": "2.0", "transformers": "5.0", "applied": ["a-patch"], "failures": {}}


@pytest.fixture
def root(tmp_path):
    for name in (table.RESULTS, table.PAGE):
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
