"""The mechanism, on a small module that stands for upstream."""

import functools
import importlib
import itertools
import logging
import sys
from unittest import mock

import pytest
from packaging.version import Version

from vllm_accel import guard
from vllm_accel.patching import Edits, Fix, Misfit, Span
from vllm_accel.patching.patch import PatchState
from vllm_accel.patching.registry import Registry
from vllm_accel.settings import SettingError

UPSTREAM = """
TABLE = {"old": 1}

def double(number, *, offset=0):
    return 2 * number + offset

class Base:
    def inherited(self):
        return 1

class Model(Base):
    limit = 1

    @classmethod
    def build(cls, number):
        return number
"""
_serial = itertools.count()


@pytest.fixture
def name(tmp_path, monkeypatch):
    """Of a module that has not been imported."""
    name = f"upstream_{next(_serial)}"
    (tmp_path / f"{name}.py").write_text(UPSTREAM)
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return caplog


def plus_one(original, *args, **kwargs):
    return original(*args, **kwargs) + 1


def edit_everything(module, edits):
    edits.wrap_in_place(module.double, plus_one)
    edits.wrap(module.Model, "inherited", plus_one)
    edits.wrap(module.Model, "build", plus_one)
    edits.replace(module.Model, "limit", 2)
    edits.put(module.TABLE, "new", 2)


def behaviour(module):
    model = module.Model
    return (
        module.double(2, offset=1),
        model().inherited(),
        model.build(1),
        model.limit,
        module.TABLE,
    )


STOCK = (5, 1, 1, 1, {"old": 1})
PATCHED = (6, 2, 2, 2, {"old": 1, "new": 2})


def make_patch(module, apply=edit_everything, file="sample_fix", **members):
    members |= {"module": module, "apply": staticmethod(apply), "__module__": f"patches.{file}"}
    members |= {"__doc__": "Why."}
    members["concerns"] = lambda _, setup: setup == "needs it"
    return type("Sample", (Fix,), members)()


def installed(*patches, **options):
    registry = Registry(patches)
    registry.install(**options)
    return registry


def committed(module):
    edit_everything(module, edits := Edits())
    edits.commit()
    return edits


def test_a_patch_waits_for_its_module(name):
    patch = make_patch(name)
    registry = installed(patch)
    assert registry.status(patch).state is PatchState.WAITING
    assert name not in sys.modules
    assert behaviour(importlib.import_module(name)) == PATCHED
    assert registry.status(patch).state is PatchState.APPLIED


def test_it_reaches_a_module_and_a_function_that_were_imported_first(name):
    module = importlib.import_module(name)
    held_elsewhere = module.double
    installed(make_patch(name))
    assert behaviour(module) == PATCHED
    assert held_elsewhere(2) == 5


@pytest.mark.parametrize("imported_first", [True, False])
def test_installing_again_changes_nothing(name, imported_first):
    if imported_first:
        importlib.import_module(name)
    registry = installed(make_patch(name))
    registry.install()
    assert behaviour(importlib.import_module(name)) == PATCHED


def test_undoing_leaves_no_trace(name):
    module = importlib.import_module(name)
    before = dict(vars(module.Model))
    committed(module).undo()
    assert behaviour(module) == STOCK
    assert dict(vars(module.Model)) == before
    assert vars(module.double) == {}


def test_it_retires_where_upstream_has_the_fix(name):
    patch = make_patch(name, needed=lambda _, module: not hasattr(module, "TABLE"))
    registry = installed(patch)
    assert behaviour(importlib.import_module(name)) == STOCK
    assert registry.status(patch).state is PatchState.NOT_NEEDED
    assert not registry.missing_fixes(None)


@pytest.mark.parametrize(
    ("release", "state"),
    [("0.37", PatchState.NOT_NEEDED), ("0.23", PatchState.DECLINED), (None, PatchState.DECLINED)],
)
def test_the_release_decides_where_the_code_that_would_tell_has_moved(name, release, state):
    patch = make_patch(name, needed=lambda _, module: module.Gone, releases=Span(fixed="0.34"))
    registry = installed(patch)
    running = release and Version(release)
    with mock.patch("vllm_accel.patching.registry.vllm_release", return_value=running):
        assert behaviour(importlib.import_module(name)) == STOCK
    assert registry.status(patch).state is state


def misfit(module, edits):
    raise Misfit("the loop has moved")


@pytest.mark.parametrize(
    ("last_step", "reason"),
    [
        (misfit, "the loop has moved"),
        (lambda module, edits: edits.replace(module.Model, "limti", 3), "limti"),
        (lambda module, edits: edits.replace(module.Model, "__bases__", None), "__bases__"),
    ],
    ids=["a probe fails", "a name is misspelt", "a write fails"],
)
def test_all_or_nothing(name, last_step, reason):
    patch = make_patch(name, lambda *args: (edit_everything(*args), last_step(*args)))
    registry = installed(patch)
    assert behaviour(importlib.import_module(name)) == STOCK
    assert registry.status(patch).state is PatchState.DECLINED
    assert reason in registry.status(patch).reason


def test_an_attribute_has_one_owner(name):
    second = make_patch(
        name, lambda module, edits: edits.replace(module.Model, "limit", 3), "rival"
    )
    registry = installed(make_patch(name), second)
    assert behaviour(importlib.import_module(name)) == PATCHED
    assert registry.status(second).reason == "Model.limit belongs to the patch sample-fix"


def test_two_patches_may_wrap_one_method(name):
    patches = (
        make_patch(name),
        make_patch(
            name, lambda module, edits: edits.wrap(module.Model, "inherited", plus_one), "b"
        ),
    )
    registry = installed(*patches)
    assert importlib.import_module(name).Model().inherited() == 3
    assert {registry.status(patch).state for patch in patches} == {PatchState.APPLIED}


def test_a_decline_is_heard_of_when_the_module_comes(name, monkeypatch):
    patch, heard = make_patch(name, misfit), []
    registry = installed(patch)
    monkeypatch.setattr(guard, "listener", lambda: heard.append(registry.wanted_by("needs it")))
    importlib.import_module(name)
    assert heard == [{patch: (PatchState.DECLINED, "the loop has moved")}]
    assert registry.wanted_by("does not need it") == {}


def test_a_displaced_patch_says_so(name):
    module, patch = importlib.import_module(name), make_patch(name)
    registry = installed(patch)
    module.Model.limit = 7
    assert registry.status(patch).state is PatchState.DISPLACED
    assert "has since patched Model.limit" in registry.status(patch).reason


def test_undoing_spares_a_newcomer(name):
    edits = committed(module := importlib.import_module(name))
    module.Model.limit = 7
    edits.undo()
    assert behaviour(module) == (5, 1, 1, 7, {"old": 1})


def test_a_patch_that_someone_has_only_wrapped_is_still_applied(name):
    module, patch = importlib.import_module(name), make_patch(name)
    registry, ours = installed(patch), module.Model.inherited

    def helper(model):
        return ours(model)

    module.Model.inherited = lambda model: helper(model) * 10
    assert (registry.status(patch).state, module.Model().inherited()) == (PatchState.APPLIED, 20)
    module.kept = ours  # vllm-ascend keeps the function that it wraps in a global.
    module.Model.inherited = functools.wraps(ours)(lambda model: module.kept(model))
    assert registry.status(patch).state is PatchState.APPLIED
    module.Model.inherited = lambda model: 10
    assert registry.status(patch).state is PatchState.DISPLACED


@pytest.mark.parametrize(
    "options",
    [{"disabled": [each]} for each in ("all", "sample-fix", "sample_fix")]
    + [{"only_report": True}],
    ids=str,
)
def test_a_disabled_patch_changes_and_stops_nothing(name, options):
    patch = make_patch(name)
    registry = installed(patch, **options)
    assert behaviour(importlib.import_module(name)) == STOCK
    assert registry.status(patch).state is PatchState.DISABLED
    assert registry.missing_fixes(None) == ({"sample-fix"} if "disabled" in options else set())


def test_report_mode_probes_in_silence(name, log):
    importlib.import_module(name)
    registry = installed(make_patch(name), make_patch(name, misfit, "unfit"), only_report=True)
    assert not log.text
    states = [status.state for status in registry.wanted_by("needs it").values()]
    assert states == [PatchState.APPLIED, PatchState.DECLINED]


def test_a_misspelt_name_gets_the_nearest(name):
    with pytest.raises(SettingError, match=r"'sampel-fix'.*Did you mean sample-fix\?"):
        installed(make_patch(name), disabled=["sampel-fix"])


def test_a_wrapper_that_raises_switches_its_whole_patch_off(name, log, monkeypatch):
    def apply(module, edits):
        edits.wrap(module.Model, "inherited", lambda *_: 1 / 0)
        edits.wrap_in_place(module.double, plus_one)

    monkeypatch.setattr(guard, "failures", {})
    module, patch = importlib.import_module(name), make_patch(name, apply)
    registry = installed(patch)
    assert (module.double(2), module.Model().inherited(), module.double(2)) == (5, 1, 4)
    assert registry.status(patch).state is PatchState.FAILED
    assert log.text.count("sample-fix (ZeroDivisionError in") == 1
