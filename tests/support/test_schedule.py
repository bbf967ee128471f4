"""CI's exceptions name tests that exist, and each kind of test has a line."""

import pytest

from tests.support import schedule
from tests.support.generated import ROOT
from vllm_accel.releases import LINES


@pytest.mark.parametrize("pattern", [*schedule.IN_CI])
def test_an_exception_names_a_test_that_exists(pattern):
    path, _, name = pattern.partition("::")
    assert (ROOT / "tests" / path).exists()
    if name.startswith("test_"):
        assert (
            f"def {name.partition('*')[0].partition('[')[0]}" in (ROOT / "tests" / path).read_text()
        )


def test_a_new_test_runs_in_ci_on_a_line_that_has_its_vendor():
    assert LINES[0] in schedule.lines_in_ci("tests/test_new.py::test_it", set())
    assert schedule.ASCEND_LINE in schedule.lines_in_ci("tests/test_new.py::test_it", {"ascend"})
    assert not schedule.lines_in_ci("tests/test_new.py::test_it", {"survey"})
