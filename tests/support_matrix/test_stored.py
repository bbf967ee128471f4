"""The stored support matrix, the support table and the answers that are given from it agree."""

import pkgutil
from collections import defaultdict
from importlib.metadata import version

import pytest

from tests.plan import made_up
from tests.support.generated import assert_generated_section
from tests.support.isolated import isolated
from tests.support_matrix import methods, table
from vllm_accel.compat import version as version_module
from vllm_accel.compat.configs import Parallel
from vllm_accel.methods import support_matrix, targets
from vllm_accel.methods.support_matrix import Status
from vllm_accel.plan import planner, reading
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms.ascend.card import AscendCard
from vllm_accel.platforms.catalog import find
from vllm_accel.platforms.rocm.card import RocmCard
from vllm_accel.releases import LINES, pinned_set


@pytest.fixture
def on(monkeypatch):
    return lambda release: monkeypatch.setattr(version_module, "vllm_version", lambda: release)


def test_the_support_table_is_generated():
    assert_generated_section("docs/models.md", "totals", table.totals())
    assert_generated_section("docs/models.md", "served", table.served())
    assert_generated_section("docs/models.md", "refused", table.refused())
    assert_generated_section("docs/models.md", "caveats", table.caveats())
    assert_generated_section("docs/models.md", "methods", table.other_methods())


def test_every_method_was_tried_on_each_architecture_that_runs():
    assert set(methods.stored()) == set(methods.servable())


@pytest.mark.parametrize("line", LINES)
def test_each_pinned_release_is_in_the_matrix(line):
    assert tuple(support_matrix.releases()) == LINES
    assert support_matrix.releases()[line].vllm == pinned_set("host", line).pins["vllm"][0]


@pytest.mark.every_line
@pytest.mark.slow
def test_no_text_architecture_is_left_out():
    from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

    assert set(_TEXT_GENERATION_MODELS) <= set(support_matrix.installed().architectures), version(
        "vllm"
    )


def stored_and_installed_layers():
    from vllm_accel.runtime.capture.conventions import identity

    records = support_matrix.installed().architectures.values()
    stored = {layer for record in records for layer in record.layers}
    return stored, {identity(pkgutil.resolve_name(layer.partition("@")[0])) for layer in stored}


@pytest.mark.every_line
@pytest.mark.slow
def test_each_stored_digest_is_that_of_the_installed_layer():
    stored, installed = isolated(stored_and_installed_layers)
    assert len(stored) > 20
    assert installed == stored


def test_a_layer_that_returns_something_else_loses_its_convention(monkeypatch):
    from vllm_accel.runtime.capture import conventions

    class Layer:
        def forward(self, states, residual):
            return self.finish((states, residual))

        def finish(self, output):
            return output

    def swapped(self, output):
        return output[::-1]

    known = {conventions.identity(Layer): "separate"}
    monkeypatch.setattr(conventions, "established", lambda: known)
    assert conventions.convention_of(Layer) == "separate"
    Layer.finish = swapped
    assert conventions.convention_of(Layer) is None


def test_no_layer_has_two_conventions_and_each_hooked_target_has_its_own():
    found = defaultdict(set)
    for release in support_matrix.releases().values():
        for record in release.architectures.values():
            assert record.layers or not record.hooked
            assert record.status in table.RAN or not record.layers
            assert record.status is Status.VERIFIED or record.reason
            for layer, convention in record.layers.items():
                found[layer].add(convention)
    assert all(len(conventions) == 1 for conventions in found.values())


def test_a_refusal_names_the_cause_and_the_way_out(on):
    on("0.35.0+rocm700")
    assert targets.refusal("HrmTextForCausalLM") == (
        "HrmTextForCausalLM cannot give aux hidden states: it runs its layers several times, "
        "so a layer id names no one state. Use another speculative method."
    )
    assert targets.refusal("Glm4MoeForCausalLM") is None
    assert targets.refusal("SomeVendorsOwnForCausalLM") is None


def test_a_refusal_names_a_release_that_serves_the_target(on):
    on("0.18.0")
    assert targets.refusal("NemotronHForCausalLM").endswith("or vLLM 0.36.0 or 0.35.0 or 0.23.0.")
    ascend = pinned_set("ascend").pins["vllm"][0]
    assert ascend in targets.pipeline_refusal("GPT2LMHeadModel")


def test_a_release_between_two_lines_gets_what_both_agree_on(on):
    on("0.19.1")
    assert "does not pass aux hidden states" in targets.pipeline_refusal("GPT2LMHeadModel")
    on("0.30.0")
    assert "several residual streams" in targets.refusal("Gemma3nForCausalLM")
    assert targets.is_hooked("GPT2LMHeadModel")
    assert targets.refusal("NemotronHForCausalLM") is None
    assert targets.pipeline_refusal("GPT2LMHeadModel") is None


@pytest.mark.parametrize("release", ["0.36.1", "0.99.0+rocm101", "0.1.dev1+g5e40263c3"])
def test_a_later_release_keeps_a_refusal_until_its_model_declares_support(on, release):
    on(release)
    assert "several times" in targets.refusal("HrmTextForCausalLM", undeclared=True)
    assert targets.refusal("HrmTextForCausalLM") is None
    assert targets.is_hooked("GPT2LMHeadModel")
    assert targets.pipeline_refusal("DeepseekV3ForCausalLM") is None


@pytest.mark.parametrize(
    ("release", "architecture", "ascend", "works"),
    [
        ("0.36.0", "DeepseekV3ForCausalLM", False, True),
        ("0.35.0", "Glm4MoeForCausalLM", False, True),
        ("0.35.0", "DeepseekV3ForCausalLM", False, True),
        ("0.23.0", "DeepseekV3ForCausalLM", False, False),
        ("0.23.0+empty", "LlamaForCausalLM", True, True),
        ("0.23.0+empty", "GPT2LMHeadModel", True, False),
        ("0.18.0+empty", "DeepseekV3ForCausalLM", True, False),
    ],
)
def test_where_states_cross_pipeline_stages(on, release, architecture, ascend, works):
    on(release)
    card = AscendCard(find("910b")) if ascend else RocmCard(find("mi300x"))
    speculation = made_up.speculation(made_up.model(architecture), parallel=Parallel(pipeline=2))
    facts = made_up.facts(speculation, card, support=reading.target_support(speculation.target))
    assert (planner.pairing(Plan(), facts).findings == ()) == works
