"""A fault of ours never stops a server that stock vLLM would run."""

import os
from contextlib import suppress

import pytest

from tests.plan import faults
from tests.simulated import cases
from tests.simulated.cases import Case
from tests.simulated.rocm import on_rocm
from tests.support import engines
from tests.support.drafts import draft
from tests.support.isolated import IsolatedError, isolated
from tests.support.targets import tiny
from vllm_accel import guard
from vllm_accel.compat.version import vllm_release
from vllm_accel.findings import Refused
from vllm_accel.patching.registry import registry

MODES = ("on", "report")
CASES = {"plain": Case(draft=None), "eagle3": Case()}
ENGINES = [f"{mode}-{kind}" for mode in MODES for kind in CASES]
FEATURES = {"VLLM_ACCEL_DRAFT_LOOKUP": "on", "VLLM_ACCEL_DRAFT_WINDOW": "16"}


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(guard, "failures", {})
    monkeypatch.setattr(guard, "listener", None)
    with faults.guard_warnings() as messages:
        yield messages


def fails_before(original):
    raise KeyError("hunter2")


def fails_after(original):
    original()
    raise KeyError("hunter2")


@pytest.mark.parametrize("wrapper", [fails_before, fails_after])
def test_upstreams_step_runs_once_for_each_call_and_one_warning_is_given(wrapper, warnings):
    calls = iter(range(9))
    guarded = guard.wrap("part", wrapper, lambda: next(calls))
    assert [guarded(), guarded()] == [0, 1]
    [warning] = warnings
    assert f"now off: part (KeyError in {__name__}, line" in warning
    assert "hunter2" not in warning


def test_refusals_and_upstreams_errors_pass_and_switch_nothing_off(warnings):
    def refuse(_):
        raise Refused("no")

    with pytest.raises(Refused):
        guard.wrap("part", refuse, int)()
    with pytest.raises(ZeroDivisionError):
        guard.wrap("part", lambda original: original(), lambda: 1 / 0)()
    assert (warnings, guard.failures) == ([], {})


def test_upstreams_first_error_passes_after_a_second_try(warnings):
    def tries_twice(original):
        try:
            original()
        except ZeroDivisionError:
            with suppress(ZeroDivisionError):
                original()
            raise

    with pytest.raises(ZeroDivisionError):
        guard.wrap("part", tries_twice, lambda: 1 / 0)()
    assert warnings == []


def test_a_part_that_right_output_needs_is_refused_every_time(warnings):
    def refuse():
        raise Refused("the output would be wrong")

    guard.listener = refuse
    guarded = guard.wrap("part", fails_before, int)
    for _ in range(2):
        with pytest.raises(Refused):
            guarded()


def each_field_missing(mode):
    """For each case and field: the outcome, and the guard's warnings."""
    os.environ["VLLM_ACCEL_MODE"] = mode
    results = {}
    for name, case in CASES.items():
        with faults.hiding() as fields, faults.guard_warnings() as warned:
            results[name, None] = cases.run_cases({name: case})[name], warned
        for field in sorted(fields):
            with faults.hiding(field), faults.guard_warnings() as warned:
                results[name, field] = cases.run_cases({name: case})[name], warned
    return {key: (o.error, o.backends, o.config, warned) for key, (o, warned) in results.items()}


@pytest.mark.slow
def test_each_field_of_vllms_that_we_read_goes_missing_in_turn():
    stock = on_rocm(cases.run_on_stock, CASES)
    for mode in MODES:
        results = on_rocm(each_field_missing, mode)
        assert len(results) > 100
        assert results["eagle3", "CacheConfig.cache_dtype"][1] == stock["eagle3"].backends
        for (name, field), (error, backends, config, warned) in results.items():
            where = mode, name, field
            assert error is None, where
            assert len(warned) <= (field is not None), (where, warned)
            # Some fields have a default, and some are read only once the plan has been applied.
            planned = results[name, None]
            assert backends in (stock[name].backends, planned[1]), where
            assert config in (stock[name].config, planned[2]), where
        assert sum(len(warned) for *_, warned in results.values()) > len(results) / 2


def with_a_broken_platform_class():
    from vllm_accel.platforms import resolve

    resolve.CLASSES["rocm"] = "vllm_accel.platforms.rocm.gone.RocmPlatform"
    with faults.guard_warnings() as warned:
        import vllm.config  # noqa: F401

        return cases.platform_name(), cases.run_cases({"eagle3": Case()})["eagle3"].error, warned


@pytest.mark.slow
def test_vllm_keeps_its_own_platform_if_ours_cannot_be_imported():
    platform, error, [warning] = on_rocm(with_a_broken_platform_class)
    assert (platform, error) == ("vllm.platforms.rocm.RocmPlatform", None)
    assert "now off: its platform class" in warning


def serve(speculative, broken=(), field=None):
    """Return the tokens, the guard's warnings, and the entry points that vLLM has called."""
    called = faults.break_entry_points(broken if callable(broken) else broken.__contains__)
    target = tiny("llama")
    with faults.guard_warnings() as warned, faults.hiding(field):
        llm = engines.start(target, speculative and dict(speculative), disable_log_stats=False)
        return engines.greedy(llm, target.prompts), warned, called


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    return draft(tmp_path_factory.mktemp("draft"), tiny("llama")).speculative_config()


@pytest.fixture(params=ENGINES)
def engine(request, eagle3):
    """Serves with the given faults, in one mode, with or without speculation."""
    mode, kind = request.param.split("-")
    speculative, env = (eagle3, FEATURES) if kind == "eagle3" else (None, {})
    env = env | {"VLLM_ACCEL_MODE": mode}
    return lambda **planted: isolated(serve, speculative, env=env, **planted)


@pytest.mark.slow
def test_an_engine_serves_while_every_entry_point_raises(engine):
    # With the patches' installation broken too, none of their entry points would be reached.
    tokens, [warning], called = engine(broken=lambda name: not name.startswith("every patch"))
    assert tokens == tiny("llama").answers
    assert "RuntimeError" in warning
    assert len(called) > 4


@pytest.mark.slow
def test_an_engine_serves_while_a_field_that_all_parts_read_is_missing(eagle3):
    field = "ModelConfig.is_hybrid"
    tokens, [warning], _ = isolated(serve, eagle3, field=field, env=FEATURES)
    assert tokens == tiny("llama").answers
    assert "AttributeError for is_hybrid" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [
        "on-eagle3",
        *(pytest.param(x, marks=pytest.mark.survey) for x in ENGINES if x != "on-eagle3"),
    ],
    indirect=True,
)
def test_an_engine_serves_while_each_entry_point_raises_in_turn(engine):
    _, warned, called = engine()
    assert not warned
    for name in sorted(called):
        tokens, warned, _ = engine(broken={name})
        assert (tokens, len(warned)) == (tiny("llama").answers, 1), name


def serve_with_an_unreadable_translation(speculative):
    from vllm_accel.methods.eagle import fit

    fit.config_for_serving = lambda *_: {"model_type": "unheard-of"}
    return serve(speculative)


@pytest.mark.slow
def test_an_engine_serves_when_vllm_rejects_our_reading_of_the_draft(eagle3):
    tokens, [warning], _ = isolated(serve_with_an_unreadable_translation, eagle3)
    assert tokens == tiny("llama").answers
    assert "now off: draft-reader" in warning


@pytest.mark.slow
@pytest.mark.every_line
def test_an_engine_stops_when_a_fix_that_right_output_needs_fails_or_is_disabled(eagle3):
    name = "draft-sampling-v1"
    if vllm_release() not in next(p for p in registry().patches if p.name == name).releases:
        pytest.skip("this release does not need the fix")
    v1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    with pytest.raises(IsolatedError, match=f"{name} has failed.*gives wrong output"):
        isolated(serve, eagle3, broken=lambda entry: entry.startswith(name), env=v1)
    with pytest.raises(IsolatedError, match=f"{name} is disabled.*gives wrong output"):
        isolated(serve, eagle3, env=v1 | {"VLLM_ACCEL_DISABLE_PATCHES": name})
