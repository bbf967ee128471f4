"""A fallback outlives the changes to a signature that cannot alter its result, and no others."""

import pkgutil

import pytest
import torch

from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = pytest.mark.skipif(LINE < "0.35", reason="It has no kernel registry.")


@pytest.fixture(scope="module")
def registry():
    from vllm_accel.platforms.host.fallbacks import registry

    return registry


@pytest.fixture
def scale(registry):
    def fallback(values: registry.Array, factor):
        return NotImplemented if factor < 0 else (values * factor).tolist()

    return fallback


def test_parameters_may_move_and_gain_options(registry, scale):
    def later(factor, values_stride, values, hint=0, offset=None):
        return "upstream"

    adapted, ones = registry.adapt(scale, later, ignoring=["hint"]), torch.ones(2)
    assert adapted(3, 1, ones) == adapted(3, 1, values=ones, hint=5) == [3, 3]
    assert adapted(3, 1, ones, offset=ones) == adapted(-3, 1, ones) == "upstream"


@pytest.mark.parametrize(
    ("later", "cause"),
    [(lambda values, factor, offset: None, "offset"), (lambda values, gain=1: None, "factor")],
)
def test_a_new_or_missing_argument_is_a_misfit(registry, scale, later, cause):
    with pytest.raises(TypeError, match=cause):
        registry.adapt(scale, later)


def adapt_all():
    import vllm_accel.platforms.host.worker  # noqa: F401  (the worker's imports come first)
    from vllm_accel.platforms.host.fallbacks import registry

    for name, (function, ignoring) in registry.DECLARED.items():
        registry.adapt(function, pkgutil.resolve_name(name), ignoring)
    return len(registry.DECLARED)


@pytest.mark.slow
def test_every_fallback_fits_the_installed_vllm():
    assert isolated(adapt_all) > 25
