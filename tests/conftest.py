import re

import pytest
from hypothesis import HealthCheck, settings

import tests.support.environment
import tests.support.forking  # noqa: F401  (before the workers start, so that they share servers)
from tests.support.line import HAS_ASCEND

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


@pytest.hookimpl(tryfirst=True)  # so that -m sees the implied marker
def pytest_collection_modifyitems(config, items):
    kept, left_out = [], []
    for item in items:
        if re.search(r"ascend(?!ing)", item.nodeid, re.IGNORECASE):
            item.add_marker("ascend")
        unwanted = item.get_closest_marker("survey") and "survey" not in config.option.markexpr
        impossible = item.get_closest_marker("ascend") and not HAS_ASCEND
        (left_out if unwanted or impossible else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
