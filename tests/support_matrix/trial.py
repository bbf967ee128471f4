"""Puts one architecture through the real engine. Call these in a process of their own."""

import gc
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support import engines
from tests.support_matrix import checkpoints, establish, recipes, reference
from tests.support_matrix.recipes import DEPTH
from vllm_accel import guard
from vllm_accel.methods.support_matrix import Status

IDS = (0, DEPTH // 2, DEPTH)
PROMPT = [17, 201, 45, 99, 3, 150, 62, 230, 8, 121, 77]


class Unvouchable(Exception):
    """The model runs, but has no states that we can vouch for."""


def start(folder, speculative, has_weights, **engine_args):
    gc.collect = lambda *_: 0  # Several passes over vLLM's heap would double the time.
    _serve_text_only()
    defaults = {
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "language_model_only": True,
        "max_model_len": 64,
        "kv_cache_memory_bytes": 64 << 20,
        "load_format": "auto" if has_weights else "dummy",
    }
    target = SimpleNamespace(path=folder, engine_args=defaults)
    llm = engines.start(target, speculative, **engine_args)
    if not has_weights:
        llm.apply_model(checkpoints.randomize)
    return llm


def choose_variant(architecture):
    """Call before vLLM looks for the class, which some packages give only to a card."""
    if architecture.startswith("MiniMaxM3"):
        importlib.import_module("tests.support_matrix.minimax_m3").install()
    if architecture in recipes.VARIANTS:
        name, variant = recipes.VARIANTS[architecture]
        package = importlib.util.module_from_spec(importlib.util.find_spec(name))
        sys.modules[name] = package
        module = importlib.import_module(f"{name}.{variant}")
        setattr(package, architecture, getattr(module, architecture))


def examine(architecture, folder, anew=False, recurs=False):
    """The fields of its Record. With `anew`, no stored convention is believed."""
    from vllm_accel.compat.worker import draft_model
    from vllm_accel.methods.aux_layers import AuxLayerError
    from vllm_accel.runtime.capture import pipeline
    from vllm_accel.runtime.capture.decoder import find_decoder
    from vllm_accel.runtime.capture.states import own_capture

    choose_variant(architecture)
    original = checkpoints.write_target(architecture, folder / "target")
    width = recipes.FIELDS.get(architecture, {}).get("hidden_size", recipes.WIDTH)
    speculative = checkpoints.write_draft(folder / "draft", IDS, own_head=False, width=width)
    engine_args = recipes.ENGINE_ARGUMENTS.get(architecture, {}) if original else {}
    if anew:
        establish.forget_the_matrix()
    llm = start(folder / "target", speculative, original is not None, **engine_args)
    [(model, draft)] = llm.collective_rpc(
        lambda worker: (worker.get_model(), draft_model(worker.model_runner))
    )
    decoder, states = find_decoder(model), original and reference.computed_by(original, PROMPT)[1]
    layers = establish.conventions_of(model, decoder, lambda: _prefill(llm, model, 1)[0], states)
    if anew:
        establish.believe(layers)
    try:
        own = own_capture(model)
    except AuxLayerError as error:
        raise Unvouchable("what its layers return is not one stream of hidden states") from error
    if anew and layers:
        model.set_aux_hidden_state_layers(IDS)

    if recurs:
        expect_no_trace_of_rejected_tokens(llm)
    status, reason = judge(llm, model, original)
    _check_borrowed_weights(model, draft, original)
    assert not guard.failures, "vLLM served it without a part of the plugin"
    can_hook = bool(layers) and not decoder.unreadable
    return {
        "status": status,
        "reason": "; ".join(filter(None, [reason, recipes.NOTES.get(architecture)])),
        "hooked": own is None,
        "layers": layers,
        "pipeline": pipeline.RUNNER_RELAYS and (can_hook or pipeline.carries_own_states(model)),
        "has_weights": original is not None,
        "as_upstream": own is not None and not _has_aliases(model),
    }


def serve_plainly(folder, has_weights):
    """Run with the patches off, after `examine`. The ids and the draft are as plain as can be."""
    speculative = checkpoints.write_draft(folder / "plain", (1, 2, 3), own_head=True)
    engines.greedy(start(folder / "target", speculative, has_weights), [PROMPT], new_tokens=2)


def _serve_text_only():
    """A wrapper's processor needs files that a tiny checkpoint lacks. Its decoder does not."""
    from vllm.config import ModelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.renderers.base import BaseRenderer

    ModelConfig._supports_multimodal_inputs = lambda _: False
    MULTIMODAL_REGISTRY.supports_multimodal_inputs = lambda _: False
    MULTIMODAL_REGISTRY.create_processor = lambda *_, **__: None
    BaseRenderer.warmup = lambda *_, **__: None


def _prefill(llm, model, new_tokens):
    """The model's output for the prompt, and the tokens that followed."""
    outputs, forward = [], model.forward

    def keeping(*args, **kwargs):
        outputs.append(establish.cloned(output := forward(*args, **kwargs)))
        return output

    # Not a hook, which a class that is compiled as a whole would skip.
    with mock.patch.object(model, "forward", keeping):
        [answer] = engines.greedy(llm, [PROMPT], new_tokens)
    return *outputs[0], answer


def last_logprobs(llm, prompt=PROMPT, count=4):
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=count, logprobs=5, detokenize=False, ignore_eos=True
    )
    [output] = llm.generate({"prompt_token_ids": prompt}, greedy, use_tqdm=False)
    answer = output.outputs[0]
    return list(answer.token_ids), sorted(x.logprob for x in answer.logprobs[-1].values())


def expect_no_trace_of_rejected_tokens(llm, plain=None):
    """The draft is random, so each step rejects. A prefill of the same text has no such past."""
    answer, stepped = last_logprobs(llm)
    prefilled = plain or last_logprobs(llm, PROMPT + answer[:-1], 1)[1]
    print("After steps, and after a prefill:", stepped, prefilled)
    if not torch.allclose(torch.tensor(stepped), torch.tensor(prefilled), rtol=0, atol=1e-3):
        raise Unvouchable("on the host, its steps under speculation differ from a prefill")


def judge(llm, model, original):
    output, captured, answer = _prefill(llm, model, new_tokens=4)
    reason = "transformers has no such model"
    if original:
        logits, states = reference.computed_by(original, PROMPT + answer)
        assert not any(map(reference.close, states, states[1:])), "a wrong layer would pass"
        expected = [states[each][: len(PROMPT)] for each in IDS]
        right = list(map(reference.close, captured, expected))
        if all(right) and reference.are_greedy(answer, logits[len(PROMPT) - 1 : -1]):
            return Status.VERIFIED, ""
        errors = [(a - b).abs().amax(1) for a, b in zip(captured, expected, strict=True)]
        print("Each state's distance from transformers', by token:", *errors)
        assert not reference.leads_to(expected[-1], output, model), "capture is wrong"
        reason = "vLLM's own output differs from transformers' on the tiny checkpoint"
    assert reference.leads_to(captured[-1], output, model), "the last state is wrong"
    return Status.RUNS, reason


def _check_borrowed_weights(model, draft, original):
    size = recipes.VOCABULARY
    embeddings, head = draft.model.embed_tokens.weight, draft.lm_head.weight
    assert all(any(each is own for own in model.parameters()) for each in (embeddings, head))
    if original:
        assert torch.equal(embeddings[:size], original.get_input_embeddings().weight[:size])


def _has_aliases(model):
    return any({"model", "embed_tokens"} & vars(each).keys() for each in model.modules())
