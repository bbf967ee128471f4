"""Recurrent layers in 16 bits, as real checkpoints are served, against transformers in float32."""

import pytest
import torch

from tests.methods.pairs import pair
from tests.platforms.rocm import models
from tests.support import engines
from tests.support.isolated import isolated

pytestmark = pytest.mark.slow
PROMPT = list(range(5, 45, 2))
TOLERANCES = {"bfloat16": 0.15, "float16": 0.02}


def errors(target, speculative_config, dtype):
    """Of log probabilities, for the tokens that vLLM chose, since rounding may change those."""
    from transformers import AutoModelForCausalLM
    from vllm import SamplingParams

    llm = engines.start(target, speculative_config, dtype=dtype)
    sampling = SamplingParams(temperature=0, max_tokens=6, logprobs=0, detokenize=False)
    answer = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)[0].outputs[0]
    model = AutoModelForCausalLM.from_pretrained(target.path, dtype=torch.float32)
    logits = model(torch.tensor([[*PROMPT, *answer.token_ids]])).logits[0, len(PROMPT) - 1 : -1]
    steps = zip(answer.token_ids, answer.logprobs, logits.log_softmax(-1).tolist(), strict=True)
    return [found[token].logprob - wanted[token] for token, found, wanted in steps]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.survey)])
def test_the_gated_delta_rule_under_speculation(dtype):
    tiny = pair("mtp on Qwen3.5")
    found = isolated(errors, tiny, tiny.speculative_config("mtp"), dtype)
    assert found == pytest.approx([0] * 6, abs=TOLERANCES[dtype])


@pytest.mark.survey
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mamba(dtype):
    found = isolated(errors, models.target("hybrid"), None, dtype)
    assert found == pytest.approx([0] * 6, abs=TOLERANCES[dtype])
