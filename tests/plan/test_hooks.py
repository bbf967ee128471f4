"""The plan in the real vLLM: made once, logged once, and carried by every copy of the config."""

import importlib
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.simulated import cases
from tests.simulated.cases import Case
from tests.simulated.rocm import on_rocm
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]


def life_of_a_plan():
    from vllm.config import replace

    from vllm_accel.plan.apply import plan_of

    cases.inspect_models_in_process()
    with tempfile.TemporaryDirectory() as folder, cases.recording(log := []):
        config = cases.engine_config(Case(), Path(folder))
        in_the_core = pickle.loads(sent := pickle.dumps(config))
        in_the_core.__post_init__()
        copies = config, in_the_core, replace(in_the_core, speculative_config=None)
        return [plan_of(each) for each in copies], log, b"vllm_accel.plan" in sent


def test_it_is_made_and_logged_once_and_travels_as_plain_data():
    (made, *copies), [logged], needs_the_plugin = isolated(life_of_a_plan)
    assert copies == [made, made]
    assert not needs_the_plugin
    headings = [line.split(":")[0].strip() for line in logged.splitlines()[1:] if line[2] != " "]
    assert [heading for heading in headings if heading != "Length"][:5] == [
        "Device",
        "Method",
        "Aux layers",
        "Backends",
        "Patches",
    ]
    assert logged.startswith("INFO: ")


def with_declined_patches(mode):
    """One patch declines as the plugin loads, and one when its module comes, after the config."""
    from vllm_accel.patching import Misfit
    from vllm_accel.patching.registry import registry

    def misfit(*_):
        raise Misfit("it has moved")

    os.environ["VLLM_ACCEL_MODE"] = mode
    patches = {patch.name: patch for patch in registry().patches}
    for name in ("draft-reader", "acceptance-watch", "longcat-ngram-history"):
        patches[name].apply = misfit
    patches["acceptance-watch"].module = "tabnanny"
    patches["longcat-ngram-history"].module = "vllm.config"
    patches["longcat-ngram-history"].needed = lambda _: True
    patches["longcat-ngram-history"].required_by = lambda speculation: speculation.tokens == 5
    found = cases.run_cases({"plain": Case(draft=None), "needs": Case(tokens=5), "wants": Case()})
    with cases.recording(late := []):
        importlib.import_module("tabnanny")
    return found, late


def test_only_a_configuration_that_wanted_a_declined_patch_hears_of_it():
    found, [late] = isolated(with_declined_patches, "on")
    assert (found["plain"].error, found["plain"].warnings) == (None, [])
    assert found["wants"].error is None
    [warning] = found["wants"].warnings
    assert "The patch draft-reader is declined: it has moved" in warning
    assert late.startswith("WARNING: The patch acceptance-watch is declined")
    assert "Without it, this configuration gives wrong output" in found["needs"].error


def test_report_mode_goes_on_past_a_declined_patch():
    outcome = isolated(with_declined_patches, "report")[0]["needs"]
    assert outcome.error is None
    assert any("Would refuse to start: The patch longcat" in x for x in outcome.warnings)


def while_layers_are_built():
    """Count what is read for two layers. Then break the choice, where the default is wrong."""
    from vllm_accel.findings import Consequence
    from vllm_accel.plan import reading
    from vllm_accel.plan.rules import Rule
    from vllm_accel.platforms.rocm import rules

    cases.inspect_models_in_process()
    spies = {name: mock.Mock(wraps=getattr(reading, name)) for name in ("with_patches", "offer")}
    with tempfile.TemporaryDirectory() as folder, cases.as_a_new_process({}):
        config = cases.engine_config(Case(), Path(folder))
        with mock.patch.multiple(reading, **spies):
            for role in ("target", "draft"):
                cases.backend_of(config, role)
    wrong = Rule("is wrong", Consequence.WRONG_OUTPUT, lambda _: True, "", backends=("ROCM_ATTN",))
    rules.RULES, reading.layer_facts = (*rules.RULES, wrong), None
    flag = {"attention_backend": "TRITON_ATTN"}
    found = cases.run_cases({"as it is": Case(), "as advised": Case(args=flag, speculative=flag)})
    return {name: spy.call_count for name, spy in spies.items()}, *found.values()


@pytest.mark.skipif(LINE == "0.18", reason="its default is TRITON_ATTN")
def test_a_layer_is_judged_from_one_reading_and_a_failed_choice_names_the_planned_backends():
    calls, failed, advised = on_rocm(while_layers_are_built)
    assert calls == {"with_patches": 2, "offer": 4}
    assert "TRITON_ATTN with --attention-backend and TRITON_ATTN with attention_b" in failed.error
    assert (advised.error, advised.backends) == (None, ("TritonAttentionBackend",) * 2)
