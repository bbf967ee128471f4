"""With Eagle3, a tiny model's answers are drawn from the distribution that transformers gives."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.support import drafts, engines, targets
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = pytest.mark.slow

SAMPLES, LENGTH, TOP_K, TEMPERATURE = 1500, 3, 3, 0.4


def load(target):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(target.path).requires_grad_(False)


def chances(target):
    """Of every answer that can be given."""
    model, found = load(target), {(): 1.0}
    for _ in range(LENGTH):
        logits = model(torch.tensor([[*target.prompts[0], *answer] for answer in found])).logits
        best = logits[:, -1].double().topk(TOP_K)
        rows = zip(best.indices.tolist(), (best.values / TEMPERATURE).softmax(-1), strict=True)
        found = {
            (*answer, token): found[answer] * float(chance)
            for answer, row in zip(found, rows, strict=True)
            for token, chance in zip(*row, strict=True)
        }
    return found


def sample(target, speculative_config):
    from vllm import SamplingParams

    roomy = {"max_num_seqs": 64, "max_num_batched_tokens": 512, "disable_log_stats": False}
    llm = engines.start(target, speculative_config, **roomy)
    common = {"temperature": TEMPERATURE, "top_k": TOP_K, "max_tokens": LENGTH, "detokenize": False}
    seeded = [SamplingParams(seed=seed, **common) for seed in range(SAMPLES)]
    prompts = [{"prompt_token_ids": target.prompts[0]}] * SAMPLES
    outputs = llm.generate(prompts, seeded, use_tqdm=False)
    counters = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    return Counter(tuple(output.outputs[0].token_ids) for output in outputs), counters


def test_sampled_answers_keep_the_targets_distribution(tmp_path):
    target = targets.tiny("llama")
    expected = isolated(chances, target)
    seen, counters = isolated(sample, target, drafts.draft(tmp_path, target).speculative_config(2))
    accepted = counters["vllm:spec_decode_num_accepted_tokens"]
    assert SAMPLES / 10 < accepted < counters["vllm:spec_decode_num_draft_tokens"] / 2
    assert seen.keys() <= expected.keys()
    wanted = [SAMPLES * chance for chance in expected.values()]
    assert chisquare([seen[answer] for answer in expected], wanted).pvalue > 0.01


def answer_with_logprobs(target, speculative_config, dtype):
    from vllm import SamplingParams

    llm = engines.start(target, speculative_config, dtype=dtype)
    greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=0, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": target.prompts[2]}, greedy, use_tqdm=False)
    tokens, rows = list(output.outputs[0].token_ids), output.outputs[0].logprobs
    logits = load(target)(torch.tensor([target.prompts[2] + tokens[:-1]])).logits[0, -len(tokens) :]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    return [row[token].logprob for row, token in zip(rows, tokens, strict=True)], expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.015)])
def test_16_bit_log_probabilities_are_near_those_in_float32(tmp_path, dtype, tolerance):
    target = targets.tiny("llama")
    config = drafts.draft(tmp_path, target).speculative_config()
    actual, expected = isolated(answer_with_logprobs, target, config, dtype)
    assert actual == pytest.approx(expected, abs=tolerance)


def seeded_answers(target):
    """For a prompt of two chunks, and for the same prompt in one step from the prefix cache."""
    from vllm import SamplingParams

    llm = engines.start(target, enable_prefix_caching=True, block_size=16)
    seeded = SamplingParams(seed=7, temperature=5, max_tokens=8, ignore_eos=True, detokenize=False)
    prompt = {"prompt_token_ids": target.prompts[2]}
    outputs = [llm.generate(prompt, seeded, use_tqdm=False)[0] for _ in range(2)]
    return [(output.num_cached_tokens, list(output.outputs[0].token_ids)) for output in outputs]


@pytest.mark.every_line
@pytest.mark.skipif(LINE >= "0.35", reason="It has no model runner V1.")
def test_chunks_do_not_change_a_seeded_answer_in_model_runner_v1():
    target, chunk = targets.tiny("llama"), engines.SMALL["max_num_batched_tokens"]
    (_, chunked), (cached, whole) = isolated(
        seeded_answers, target, env={"VLLM_USE_V2_MODEL_RUNNER": "0"}
    )
    assert len(target.prompts[2]) - cached <= chunk < len(target.prompts[2])
    assert chunked == whole != target.answers[2][:8]
