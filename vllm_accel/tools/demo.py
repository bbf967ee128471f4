"""A small real model and its Eagle3 draft, on whatever device this machine has."""

import time
from collections.abc import Callable, Sequence
from statistics import fmean

from vllm_accel.compat.configs import Fields
from vllm_accel.methods import bundled
from vllm_accel.tools import engines, workload
from vllm_accel.tools.prompts import Prompt

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = bundled.FOLDER
SPECULATIVE_TOKENS, LOOKUP_TOKENS = 2, 5
MAX_MODEL_LEN = 4096


def start(method: str, length: int, flags: Sequence[str] = ()) -> engines.Engine:
    defaults = f"--max-model-len={MAX_MODEL_LEN}", "--no-enable-prefix-caching"
    arguments = engines.arguments(TARGET, [*defaults, *flags])
    config = engines.speculative(arguments, None if method == "ngram" else str(DRAFT), method)
    arguments.speculative_config = config | {"num_speculative_tokens": length} if length else None
    return engines.start(arguments)


def answer(
    method: str,
    length: int,
    flags: list[str],
    question: str,
    most: int,
    show: Callable[[str], None],
) -> Fields:
    """Answer the question with up to `most` tokens, and show the text piece by piece."""
    from vllm.platforms import current_platform

    engine, text = start(method, length, flags), ""
    tokenizer = engine.get_tokenizer()
    prompts = Prompt("Say what a compiler is."), Prompt(question)
    warm_up, prompt = workload.tokenize(prompts, tokenizer, engine.model_config.max_model_len - 1)
    engines.complete(engine, [warm_up], 16)  # The first steps record graphs or compile kernels.

    def show_new_text(tokens: list[int]) -> None:
        nonlocal text
        # A character can span tokens, and is held back until it is whole.
        shown, text = text, tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
        show(text[len(shown) :])

    began = time.perf_counter()
    [result] = engines.complete(engine, [prompt], most, on_step=show_new_text)
    gains = result.gains[1:-1] or [1]  # The first step has no draft, and the last may be cut short.
    return {
        "text": text,
        "tokens_per_second": len(result.tokens) / (time.perf_counter() - began),
        "acceptance_by_position": [fmean(gain > n + 1 for gain in gains) for n in range(length)],
        "device": current_platform.get_device_name(),
    }
