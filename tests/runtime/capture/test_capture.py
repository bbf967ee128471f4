"""The states that the real engine's target returns, against transformers'."""

import re

import pytest
import torch

from tests.patches.configs import STOCK, eagle3, refusal
from tests.support import engines
from tests.support.drafts import draft
from tests.support.isolated import isolated
from tests.support.line import LINE, by_line
from tests.support.targets import DEPTH, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
PROMPT = 1
TOO_DEEP = {"0.35": "KeyError: 1", "0.23": "AssertionError", "0.18": "too many values to unpack"}
NO_FUSION = {"fuse_norm_quant": False, "fuse_act_quant": False}


def captured(llm, target):
    """[tokens, ids, width] from the model call that prefills the prompt."""
    outputs = []
    [hook] = llm.apply_model(
        lambda model: model.register_forward_hook(lambda *call: outputs.append(call[-1]))
    )
    engines.greedy(llm, [target.prompts[PROMPT]], new_tokens=1)
    hook.remove()
    return torch.stack(outputs[0][1], dim=1)[: len(target.prompts[PROMPT])]


def assert_right(states, target, ids):
    expected = target.states(PROMPT, ids)[: len(target.prompts[PROMPT])]
    torch.testing.assert_close(states, expected, rtol=1e-4, atol=1e-4)


def overwrite_inputs_like_a_fused_norm():
    from vllm.model_executor.layers.layernorm import RMSNorm

    forward = RMSNorm.forward

    def in_place(norm, hidden_states, residual=None):
        if residual is None:
            return forward(norm, hidden_states)
        normed, added = forward(norm, hidden_states, residual)
        return hidden_states.copy_(normed), residual.copy_(added)

    RMSNorm.forward = in_place


@pytest.mark.parametrize("name", ["llama", "minimax-m2"] if LINE == "0.18" else ["llama"])
def test_one_state_for_each_id_in_the_drafts_order(tmp_path, name):
    target = tiny(name)
    orders = [(DEPTH, 0, 3), (5, 2, 4), (3, 3, 3), (0, 1, DEPTH), (2, 4, 5)]

    def capture_each():
        overwrite_inputs_like_a_fused_norm()
        speculative = draft(tmp_path, target, ids=orders[0]).speculative_config()
        llm = engines.start(target, speculative, enable_prefix_caching=False, enforce_eager=True)
        states = [captured(llm, target)]
        if LINE >= "0.35":
            return states  # The setter of vLLM's Transformers backend works only once.
        for ids in orders[1:]:
            llm.apply_model(lambda model, ids=ids: model.set_aux_hidden_state_layers(ids))
            states.append(captured(llm, target))
        return states

    for ids, states in zip(orders, isolated(capture_each), strict=False):
        assert_right(states, target, ids)


def test_a_call_that_was_cut_short_leaves_no_state_behind(tmp_path):
    """The host does this where it gives up recording a graph, as it does at any experts."""
    # 0.18 rounds DeepSeek's router logits, so its states there are not exact.
    target, ids = tiny("minimax-m2" if LINE == "0.18" else "deepseek-v3"), (DEPTH, 0, 3)

    def fail_once(model):
        forward = model.forward

        def again(**inputs):
            hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
            with hook, pytest.raises(ZeroDivisionError):
                forward(**inputs)
            return forward(**inputs)

        model.forward = again

    def serve():
        llm = engines.start(target, draft(tmp_path, target, ids=ids).speculative_config())
        llm.apply_model(fail_once)
        return captured(llm, target)

    assert_right(isolated(serve), target, ids)


@pytest.mark.parametrize(
    ("depth", "ids", "stock_failure"),
    [
        (1, [2, 30, 58], by_line(TOO_DEEP)),
        (6, None, "shapes cannot be multiplied|weight must match x"),
    ],
    ids=["ids too deep", "repeated defaults"],
)
def test_a_shrunk_target_serves_only_with_the_patches(tmp_path, depth, ids, stock_failure):
    def serve():
        shrunk = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": depth}}
        llm = engines.start(tiny("llama"), eagle3(tmp_path, ids), **shrunk)
        assert len(engines.greedy(llm, [[1, 2, 3]], new_tokens=4)[0]) == 4

    assert re.search(stock_failure, isolated(refusal, serve, env=STOCK))
    assert isolated(refusal, serve) is None


@pytest.mark.skipif(LINE != "0.18", reason="later lines have upstream's fix")
def test_minimax_is_no_target_without_the_patches(tmp_path):
    def serve():
        engines.start(tiny("minimax-m2"), eagle3(tmp_path), load_format="dummy")

    off = {"VLLM_ACCEL_DISABLE_PATCHES": "minimax-m2-target,aux-capture"}
    assert "does not support EAGLE3" in isolated(refusal, serve, env=off)


def test_capture_survives_compilation_cold_and_warm(tmp_path):
    # Hooks alone; the model's own capture with a copy of the embeddings; and the two together.
    target = tiny(by_line({"0.18": "minimax-m2", "0.23": "llama", "0.35": "deepseek-v3"}))
    ids = (DEPTH, 0, 3)
    speculative = draft(tmp_path / "draft", target, ids=ids).speculative_config()

    def serve():
        from vllm.compilation.counter import compilation_counter
        from vllm.platforms import current_platform

        # As a vendor's compiler plugs in: tracing and the cache are real, but Inductor is spared.
        compiler = "vllm.compilation.compiler_interface.EagerAdaptor"
        type(current_platform).get_compile_backend = classmethod(lambda _: compiler)
        compilation = {"mode": 3, "pass_config": NO_FUSION, "compile_sizes": []}
        llm = engines.start(target, speculative, compilation_config=compilation)
        return captured(llm, target), compilation_counter.num_aot_artifacts_loaded

    env = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "VLLM_USE_MEGA_AOT_ARTIFACT": "0"}
    (cold, cold_loads), (warm, warm_loads) = (isolated(serve, env=env) for _ in range(2))
    assert (cold_loads, warm_loads) == (0, 2)  # the target's graph and the draft's
    assert_right(cold, target, ids)
    assert_right(warm, target, ids)
