"""The end-to-end checks, on a real Ascend or AMD card: `pytest -m device`."""

import pytest

from tests.simulated.cases import platform_name
from tests.support import engines
from tests.support.isolated import isolated
from vllm_accel import settings
from vllm_accel.platforms.catalog import detect
from vllm_accel.platforms.resolve import CLASSES

# Naming the host rehearses these checks where there is no card.
VENDOR = "host" if settings.PLATFORM.value() == "host" else getattr(detect(), "vendor", None)

pytestmark = [
    pytest.mark.device,
    pytest.mark.slow,
    pytest.mark.skipif(VENDOR is None, reason="needs an Ascend or AMD card"),
]

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Explain how a rainbow forms.", "Write a Python function that reverses a string."]
NEW_TOKENS = 48
# Kernels round differently in 16 bits, so a near tie may go either way.
NEAR_TIE = 0.25
VARIANTS = {"the chosen backend": {}}
if VENDOR == "rocm":
    VARIANTS["our kernel"] = {settings.ATTENTION_BACKEND.name: "ACCEL_VERIFY"}


def serve():
    from importlib.resources import files

    from vllm import LLM

    draft = str(files("vllm_accel") / "demo_draft")
    llm = LLM(
        TARGET,
        speculative_config={"method": "eagle3", "model": draft, "num_speculative_tokens": 3},
        dtype="float16",
        max_model_len=512,
        max_num_seqs=4,
        disable_log_stats=False,
    )
    tokenizer = llm.get_tokenizer()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    answers = engines.greedy(llm, prompts, NEW_TOKENS)
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    accepted, drafts = (
        counts[f"vllm:spec_decode_num_{of}"] for of in ("accepted_tokens", "drafts")
    )
    return {
        "platform": platform_name(),
        "shortfall": max(map(shortfall, prompts, answers)),
        "acceptance length": 1 + accepted / drafts,
    }


def shortfall(prompt, answer):
    """How far the answer's worst token is below transformers' best, in float32 on the CPU."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(TARGET).float()
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return (logits.max(-1).values - logits[range(len(answer)), answer]).max().item()


@pytest.fixture(scope="module", params=VARIANTS)
def served(request):
    return isolated(serve, env=VARIANTS[request.param], fresh=True)


def test_our_platform_is_the_active_one(served):
    assert served["platform"] == CLASSES[VENDOR]


def test_greedy_tokens_are_those_of_transformers(served):
    assert served["shortfall"] < NEAR_TIE


def test_the_draft_is_accepted(served):
    assert served["acceptance length"] > 1.3
