"""A target with no capture of its own, under each way of running the engine."""

import functools
import sys
from unittest import mock

import pytest
import torch

from tests.patches.configs import refusal
from tests.support import engines
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support_matrix import checkpoints, reference, trial
from tests.support_matrix.trial import IDS, PROMPT

pytestmark = pytest.mark.slow
only_newest = pytest.mark.skipif(LINE < "0.35", reason="older lines cannot do this")
GPT2 = "GPT2LMHeadModel"
NO_FUSION = {"fuse_norm_quant": False, "fuse_act_quant": False}


def watch(worker):
    def keep(_model, _args, output):
        if isinstance(output, tuple):
            worker.states.append(torch.stack(output[1]).tolist())

    worker.states = []
    if relay := getattr(worker.model_runner, "pp_handler", None):
        join = relay.add_upstream_aux_hidden_states
        relay.add_upstream_aux_hidden_states = lambda *args: (
            keep(None, None, joined := join(*args)) or joined
        )
    else:
        worker.get_model().register_forward_hook(keep)


def serve(architecture, folder, ids=IDS, new_tokens=4, **engine_args):
    """Checks the tokens, and every step's first state on each worker that drafts."""
    original = checkpoints.write_target(architecture, folder / "target")
    speculative = checkpoints.write_draft(folder / "draft", ids, own_head=False)
    llm = trial.start(folder / "target", speculative, has_weights=True, **engine_args)
    llm.collective_rpc(watch)
    [answer] = engines.greedy(llm, [PROMPT], new_tokens)

    logits, states = reference.computed_by(original, PROMPT + answer)
    assert reference.are_greedy(answer, logits[len(PROMPT) - 1 : -1])
    expected = torch.stack([states[each] for each in ids])
    drafting = [steps for steps in llm.collective_rpc(lambda worker: worker.states) if steps]
    for prefill, *steps in (map(torch.tensor, each) for each in drafting):
        assert reference.close(prefill[:, : len(PROMPT)], expected[:, : len(PROMPT)])
        # A step starts with the last token that was accepted, so no two start at the same one.
        later = range(len(PROMPT), expected.shape[1])
        starts = [
            next(at for at in later if reference.close(step[:, 0], expected[:, at]))
            for step in steps
        ]
        assert len(set(starts)) == len(starts) > 0
    return llm, len(drafting)


def test_compiled_cold_and_from_a_warm_cache(tmp_path):
    def loads():
        from vllm.compilation.counter import compilation_counter
        from vllm.platforms import current_platform

        # As a vendor's compiler plugs in: tracing and the cache are real, but Inductor is spared.
        compiler = "vllm.compilation.compiler_interface.EagerAdaptor"
        type(current_platform).get_compile_backend = classmethod(lambda _: compiler)
        compilation = {"mode": 3, "pass_config": NO_FUSION, "compile_sizes": []}
        serve(GPT2, tmp_path, (4, 0, 2), enforce_eager=False, compilation_config=compilation)
        return compilation_counter.num_aot_artifacts_loaded

    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "VLLM_USE_MEGA_AOT_ARTIFACT": "0"}
    assert [isolated(loads, env=env) for _ in range(2)] == [0, 2]  # the target's and the draft's


@only_newest
def test_graph_replay_gives_each_step_its_own_states(tmp_path):
    """Under a later version number, which must switch off neither the hooks nor the graphs."""

    def python_calls():
        import vllm
        from vllm.model_executor.models.gpt2 import GPT2Model

        vllm.__version__ = "0.99.0"
        calls, forward = [], GPT2Model.forward

        @functools.wraps(forward)
        def counted(*args, **kwargs):
            calls.append(None)
            return forward(*args, **kwargs)

        GPT2Model.forward = counted
        serve(GPT2, tmp_path, new_tokens=12, enforce_eager=False)
        return len(calls)

    assert isolated(python_calls) <= 3  # The other steps were replayed.


def test_tensor_parallel(tmp_path):
    assert isolated(lambda: serve("CohereForCausalLM", tmp_path, tensor_parallel_size=2)[1]) == 2


@only_newest
@pytest.mark.parametrize(
    ("architecture", "ids"),
    [
        (GPT2, (0, 2, 4)),  # 2 is where the stages meet.
        ("MiniMaxM2ForCausalLM", (1, 2, 3)),  # Its own capture stays within a stage.
    ],
)
def test_pipeline_parallel(tmp_path, architecture, ids):
    assert isolated(lambda: serve(architecture, tmp_path, ids, pipeline_parallel_size=2)[1]) == 1


@pytest.mark.every_line
@pytest.mark.skipif(LINE >= "0.35", reason="it works there")
def test_pipeline_parallel_is_refused_at_configuration_time(tmp_path):
    def configure():
        from vllm import EngineArgs

        engines.inspect_models_in_process()
        checkpoints.write_target(GPT2, tmp_path / "target")
        speculative = checkpoints.write_draft(tmp_path / "draft", IDS, own_head=True)
        EngineArgs(
            str(tmp_path / "target"),
            speculative_config=speculative,
            pipeline_parallel_size=2,
            **engines.SMALL,
        ).create_engine_config()

    assert "Use --pipeline-parallel-size 1, or vLLM 0.36.0" in isolated(refusal, configure)


@pytest.mark.every_line
def test_extract_hidden_states_saves_transformers_states(tmp_path):
    ids = [1, 2, 3, 4]

    def extract():
        from safetensors.torch import load_file
        from vllm import SamplingParams
        from vllm.distributed.kv_transfer.kv_connector.v1 import (
            example_hidden_states_connector as connector,
        )

        original = checkpoints.write_target(GPT2, tmp_path / "target")
        speculative = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
        }
        transfer = {
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "states")},
        }
        unchunked = {"enable_chunked_prefill": False, "max_num_batched_tokens": 64}
        llm = trial.start(
            tmp_path / "target", speculative, True, kv_transfer_config=transfer, **unchunked
        )
        sampling = SamplingParams(max_tokens=1, detokenize=False)
        # The second request's steps also see the first one's file to its end.
        first, _ = (llm.generate({"prompt_token_ids": PROMPT}, sampling)[0] for _ in range(2))
        load = getattr(connector, "load_hidden_states", load_file)
        saved = load(first.kv_transfer_params["hidden_states_path"])["hidden_states"]
        states = reference.computed_by(original, PROMPT)[1]
        return saved, torch.stack([states[each] for each in ids], dim=1)

    assert reference.close(*isolated(extract))


def test_without_speculation_the_model_is_untouched(tmp_path):
    def traces():
        checkpoints.write_target(GPT2, tmp_path)
        [model] = trial.start(tmp_path, None, has_weights=True).apply_model(lambda model: model)
        hooked = [each for each in model.modules() if each._forward_hooks | each._forward_pre_hooks]
        added = {"forward", "model", "set_aux_hidden_state_layers"} & vars(model).keys()
        return len(hooked), added, "vllm_accel.runtime.capture.states" in sys.modules

    assert isolated(traces) == (0, set(), False)


@pytest.mark.parametrize("step", ["interface.embeddings.expose", "states._wrap_forward"])
def test_after_a_fault_in_the_capture_the_models_own_serves(tmp_path, step):
    """The first step runs as the model is built, and the second after its hooks are on."""

    def traces():
        from vllm_accel import guard

        with mock.patch(f"vllm_accel.runtime.capture.{step}", side_effect=KeyError):
            # These ids are plain, but the fault must find hooks to take back.
            mock.patch("vllm_accel.runtime.capture.states._missed_by_own_capture", two).start()
            llm, _ = serve("MiniMaxM2ForCausalLM", tmp_path, (1, 2, 3))
        [model] = llm.apply_model(lambda model: model)
        hooks = [hook for layer in model.model.layers for hook in layer._forward_hooks.values()]
        return list(guard.failures), any("vllm_accel" in hook.__module__ for hook in hooks)

    def two(_decoder):
        return {2}

    assert isolated(traces) == (["aux-capture"], False)


@only_newest
def test_after_a_fault_a_pipeline_stage_promises_no_states():
    def has_stage():
        from vllm_accel.runtime.capture import states

        model = torch.nn.Module()
        model.layers, model.config = torch.nn.ModuleList([torch.nn.Identity()]), mock.Mock()
        two_stages = mock.Mock(return_value=mock.Mock(world_size=2))
        mock.patch.multiple(states, get_pp_group=two_stages, own_capture=lambda _: None).start()
        mock.patch.object(states.pipeline, "Stage").start()
        with mock.patch.object(states, "Hooks", side_effect=KeyError), pytest.raises(KeyError):
            states.capture(model, (1,))
        return hasattr(model, "aux_stage")

    assert not isolated(has_stage)


def test_a_layer_that_has_changed_is_refused_before_weights_load(tmp_path):
    def start():
        from vllm.model_executor.models.commandr import CohereDecoderLayer

        forward = CohereDecoderLayer.forward

        def separating(layer, positions, hidden_states, residual):
            hidden_states, residual = forward(layer, positions, hidden_states, residual)
            return hidden_states - residual, residual

        CohereDecoderLayer.forward = separating
        checkpoints.write_target("CohereForCausalLM", tmp_path / "target")
        (tmp_path / "target" / "model.safetensors").unlink()
        speculative = checkpoints.write_draft(tmp_path / "draft", IDS, own_head=True)
        trial.start(tmp_path / "target", speculative, has_weights=True)

    why = isolated(refusal, start)
    assert "CohereForCausalLM cannot give aux hidden states: what CohereDecoderLayer" in why
