from hypothesis import HealthCheck, settings

import tests.support.environment  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if "survey" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[each for each in items if "survey" in each.keywords])
        items[:] = [each for each in items if "survey" not in each.keywords]
