"""One architecture of each convention is tested again, on the stored conventions."""

import pytest

from tests.patches.configs import STOCK, refusal
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support_matrix import checkpoints, methods, recipes, trial
from vllm_accel.methods import support_matrix

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

SAMPLE = {
    "GPTNeoXForCausalLM": "the whole stream, and embeddings under another name",
    "MixtralForCausalLM": "a separate residual",
    "CohereForCausalLM": "a residual that is already added",
}
if LINE >= "0.35":
    SAMPLE |= {
        "SolarForCausalLM": "a loop that blends earlier states in",
        "MiMoForCausalLM": "the interface, and no capture",
        "Gemma3ForConditionalGeneration": "a wrapper with no interface",
        "BloomForCausalLM": "ALiBi on the host",
        "GptOssForCausalLM": "experts with biases on the host",
        "MiniMaxM3SparseForCausalLM": "a model's own kernels on the host",
    }


@pytest.mark.parametrize("architecture", SAMPLE)
def test_it_is_as_the_matrix_says(tmp_path, architecture):
    stored = support_matrix.installed().architectures[architecture]
    found = isolated(trial.examine, architecture, tmp_path)
    assert found["status"] is stored.status
    assert (found["hooked"], found["layers"]) == (stored.hooked, stored.layers)


@pytest.mark.skipif(LINE < methods.LINE, reason="the other methods' trials ran on a later line")
@pytest.mark.parametrize(
    ("architecture", "method"), [("GPTNeoXForCausalLM", "eagle"), ("MiMoForCausalLM", "mtp")]
)
def test_another_method_is_as_the_matrix_says(tmp_path, architecture, method):
    found = isolated(methods.trial_of, architecture, method, tmp_path)
    assert found["verdict"] == methods.stored()[architecture][method] != methods.FAILS


def test_a_wrapper_that_declares_support_serves_a_decoder_that_lacks_it(tmp_path):
    def examine():
        llava = "LlavaForConditionalGeneration"
        recipes.FIELDS[llava] = {"text_config": {"model_type": "mixtral"}}
        return trial.examine(llava, tmp_path)

    found = isolated(examine)
    assert (found["status"], found["hooked"]) == (support_matrix.Status.VERIFIED, True)


@pytest.mark.skipif(LINE < "0.35", reason="the support matrix states its gains for this line")
@pytest.mark.parametrize(
    ("architecture", "failure"),
    [("MixtralForCausalLM", "EAGLE3 interface"), ("GPTNeoXForCausalLM", "input embedding")],
)
def test_it_fails_on_stock(tmp_path, architecture, failure):
    def serve():
        checkpoints.write_target(architecture, tmp_path / "target")
        return refusal(trial.serve_plainly, tmp_path, has_weights=True)

    assert support_matrix.installed().architectures[architecture].stock
    assert failure in isolated(serve, env=STOCK)


@pytest.mark.skipif(LINE == "0.18", reason="its list of model types refuses first")
def test_a_refused_target_stops_before_weights_load(tmp_path):
    def serve():
        from vllm_accel.methods.support_matrix import Record, Status

        # Its layers can be read, so only the support matrix's word stops it.
        support_matrix.installed().architectures["MixtralForCausalLM"] = Record(
            Status.REFUSED, "attention", "it is made up"
        )
        checkpoints.write_target("MixtralForCausalLM", tmp_path / "target")
        (tmp_path / "target" / "model.safetensors").unlink()
        trial.serve_plainly(tmp_path, has_weights=True)

    assert "cannot give aux hidden states: it is made up" in isolated(refusal, serve)


@pytest.mark.skipif(LINE >= "0.35", reason="upstream exposes it there")
def test_a_loop_that_captures_is_reached_though_its_class_has_no_interface(tmp_path):
    def layers():
        from vllm.model_executor.model_loader import base_loader

        class Built(Exception):
            pass

        def stop(model, *_):  # Its recurrent layers do not run on the host.
            raise Built(model)

        base_loader.process_weights_after_loading = stop
        checkpoints.write_target("Qwen3NextForCausalLM", tmp_path / "target")
        with pytest.raises(Built) as built:
            trial.serve_plainly(tmp_path, has_weights=True)
        [model] = built.value.args
        model.set_aux_hidden_state_layers((1, 2, 3))
        return model.model.aux_hidden_state_layers

    assert isolated(layers) == (1, 2, 3)
