import functools
import importlib.util
import itertools
import sys

import pytest

from vllm_accel.patching import Misfit, probes


def check(config):
    if config.kind not in ["a", "b"]:
        raise ValueError(f"{config.kind} is not supported")
    return config.size + 1


def reworded(config: object) -> int:
    """Has a docstring, annotations, a longer list and another message."""
    if config.kind not in [
        "a",
        "b",  # and a comment
        "c",
    ]:
        raise ValueError("Unsupported")
    return config.size + 1


def other_logic(config):
    if config.kind not in ["a", "b"]:
        raise ValueError(f"{config.kind} is not supported")
    return config.size + 2


def test_a_fingerprint_sees_logic_and_not_wording():
    assert probes.fingerprint(check) == probes.fingerprint(reworded)
    with pytest.raises(Misfit, match=f"other_logic has changed.*{probes.fingerprint(other_logic)}"):
        probes.expect_fingerprint(other_logic, probes.fingerprint(check))


def test_a_fingerprint_can_keep_to_the_statements_that_matter():
    assert probes.fingerprint(check, "kind") == probes.fingerprint(other_logic, "kind")
    assert probes.fingerprint(check, "size") != probes.fingerprint(other_logic, "size")


def test_a_missing_parameter_is_named():
    probes.expect_parameters(check, "config")
    with pytest.raises(Misfit, match="check takes no prefix"):
        probes.expect_parameters(check, "config", "prefix")


def test_the_original_is_found_under_other_peoples_wrappers():
    vendor = {"__name__": "vendor"}
    exec("def wrap(inner): return lambda config: inner(config)\ndef copy(config): ...", vendor)
    twice = vendor["wrap"](functools.singledispatch(check))
    assert probes.defined_in(sys.modules[__name__], twice) is check
    with pytest.raises(Misfit, match="replaced by vendor"):
        probes.defined_in(sys.modules[__name__], vendor["copy"])


LAYER = """
import functools

def scaled(states):
    return states * 2

def unused(states):
    return states * 3

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper

class Other:
    def borrowed(self, states):
        return states * 4

class Base:
    def forward(self, states, residual):
        return self.finish(states), residual

class Layer(Base):
    @logged
    def forward(self, states, residual=None):
        "Adds."
        assert states is not None, "no states"
        if self.kind == "full":
            states = scaled(Other.borrowed(self, states)) + self.shift(self.bias)
        output = super().forward(states, residual)
        return output

    def finish(self, states):
        return states * 5

    @staticmethod
    def shift(bias):
        return bias * 6

    @property
    def bias(self):
        return 7

    def load_weights(self):
        return 8
"""


@pytest.fixture
def digest_of(tmp_path):
    numbers = itertools.count()

    def digest(source):
        file = tmp_path / f"layer_{next(numbers)}.py"
        file.write_text(source)
        spec = importlib.util.spec_from_file_location("models.layer", file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return probes.call_fingerprint(module.Layer)

    return digest


@pytest.mark.parametrize(
    ("before", "after", "matters"),
    [
        ("return output", "return output[::-1]", True),
        ("residual=None", "residual=0", True),
        ('"full"', '"linear"', True),
        ("self.finish(states), residual", "self.finish(states) + residual, residual", True),
        ("return function(*args)", "return function(*args)[0]", True),
        ("def load_weights", "def __call__", True),
        *[(code, f"{code}0", True) for code in ("* 2", "* 4", "* 5", "* 6", "return 7")],
        *[(code, f"{code}0", False) for code in ("* 3", "return 8")],
        ('"Adds."', "# Sums.", False),
        ('"no states"', '"none"', False),
        ("def finish(self, states):", "def finish(self, states: int) -> int:", False),
    ],
)
def test_a_call_fingerprint_sees_all_that_decides_the_result(digest_of, before, after, matters):
    assert LAYER.count(before) == 1
    assert (digest_of(LAYER.replace(before, after)) != digest_of(LAYER)) == matters
