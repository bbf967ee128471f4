import functools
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
