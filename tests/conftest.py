import pytest
from hypothesis import HealthCheck, settings

import tests.support.environment
import tests.support.forking  # noqa: F401  (before the workers start, so that they share servers)
from tests.support import schedule
from tests.support.line import HAS_ASCEND, LINE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "ascend: needs vllm-ascend; implied by the word `ascend` in the test's id"
    )


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        choices=["ci", "full"],
        help="run this line's share of CI or of ./dev full: see tests/support/schedule.py",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:  # before -m selects
        if schedule.names_ascend(item.nodeid):
            item.add_marker("ascend")
    yield
    config.hook.pytest_deselected(items=[item for item in items if not _wanted(item, config)])
    items[:] = [item for item in items if _wanted(item, config)]
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow_files, schedule.file_rank(item.nodeid)))


def _wanted(item, config):
    markers, share = {marker.name for marker in item.iter_markers()}, config.option.share
    if "ascend" in markers and not HAS_ASCEND:
        return False
    if share is None:
        return "survey" not in markers or "survey" in config.option.markexpr
    if LINE in schedule.OLD_LINES and "every_line" not in markers:
        return False
    return share == "full" or LINE in schedule.lines_in_ci(item.nodeid, markers)
