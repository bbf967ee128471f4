"""SmolLM2 and the demo's draft in the real engine, against transformers."""

import pytest
import wrapt

from tests.support import engines
from tests.support.isolated import isolated
from vllm_accel.tools import demo, workload

pytestmark = pytest.mark.slow

NEW_TOKENS = 32
EAGLE3 = {"method": "eagle3", "model": str(demo.DRAFT), "num_speculative_tokens": 3}
# Sixteen blocks. The prompts fit together, but they outgrow that as they are answered.
CRAMPED = {
    "block_size": 16,
    "max_model_len": 128,
    "num_gpu_blocks_override": 16,
    "max_num_batched_tokens": 32,
}


def from_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(demo.TARGET)
    model = AutoModelForCausalLM.from_pretrained(demo.TARGET, dtype=torch.float32)
    prompts = workload.tokenize(workload.BUILT_IN[:6], tokenizer, 96)
    answers = [
        model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist()
        for ids in prompts
    ]
    return prompts, [answer[len(ids) :] for ids, answer in zip(prompts, answers, strict=True)]


def spy_on(callable_class):
    """Return a list that gains each instance as it is called."""
    called = []
    wrapt.wrap_function_wrapper(
        callable_class, "__call__", lambda call, one, a, k: called.append(one) or call(*a, **k)
    )
    return called


def from_the_engine(prompts, speculative_config):
    from triton.runtime.interpreter import GridExecutor
    from vllm import LLM

    import vllm_accel.platforms.host.worker  # noqa: F401  (the worker's imports come first)
    from vllm_accel.platforms.host.graphs.replay import Graph

    launches, replays = spy_on(GridExecutor), spy_on(Graph)
    engines.inspect_models_in_process()
    options = {"dtype": "float32", "kv_cache_memory_bytes": 64 << 20, "disable_log_stats": False}
    llm = LLM(demo.TARGET, speculative_config=speculative_config, **options, **CRAMPED)
    alone = [engines.greedy(llm, [prompt], NEW_TOKENS)[0] for prompt in prompts[:3]]
    together = engines.greedy(llm, prompts, NEW_TOKENS)
    counters = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    counters["interpreted"] = {launch.fn.__name__ for launch in launches}
    counters["graphs"] = len(set(replays))
    return alone, together, counters


@pytest.fixture(scope="module")
def reference():
    return isolated(from_transformers)


@pytest.mark.parametrize("speculative_config", [None, EAGLE3], ids=["plain", "eagle3"])
def test_the_tuned_path_gives_transformers_greedy_tokens(reference, speculative_config):
    """Through chunked prefill, prefix caching and preemption."""
    prompts, expected = reference
    alone, together, counters = isolated(from_the_engine, prompts, speculative_config)
    assert alone == expected[: len(alone)]
    assert together == expected
    assert min(map(len, prompts)) > CRAMPED["max_num_batched_tokens"]
    assert counters["vllm:prefix_cache_hits"] > 0
    assert counters["vllm:num_preemptions"] > 0
    assert counters["interpreted"] == set()
    # The target's, the draft's first and later passes, and the one that only fills its cache.
    assert counters["graphs"] == (4 if speculative_config else 1)
    if speculative_config:
        accepted = counters["vllm:spec_decode_num_accepted_tokens"]
        assert accepted > 0.4 * counters["vllm:spec_decode_num_drafts"]


def embedded_by_both(prompts):
    import torch
    from transformers import AutoModel
    from vllm import LLM

    engines.inspect_models_in_process()
    pooling = {"runner": "pooling", "convert": "embed", "kv_cache_memory_bytes": 64 << 20}
    llm = LLM(demo.TARGET, dtype="float32", **pooling, **CRAMPED)
    ours = llm.embed([{"prompt_token_ids": ids} for ids in prompts], use_tqdm=False)
    model = AutoModel.from_pretrained(demo.TARGET, dtype=torch.float32)
    last = [model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in prompts]
    return [each.outputs.embedding for each in ours], [
        (each / each.norm()).tolist() for each in last
    ]


def test_a_pooling_model_gives_transformers_embeddings(reference):
    for ours, expected in zip(*isolated(embedded_by_both, reference[0][:2]), strict=True):
        assert ours == pytest.approx(expected, abs=1e-4)
