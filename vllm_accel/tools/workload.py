"""The prompts that calibrate and tune measure on, and means over them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_accel.tools.prompts import Prompt

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

# Mixed, so that any first few of them span chat, code, sums and facts.
BUILT_IN = tuple(map(Prompt, Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines()))


def tokenize(prompts: Sequence[Prompt], tokenizer: "TokenizerLike", room: int) -> list[list[int]]:
    """Apply the model's chat template, if it has one. A long prompt keeps its end."""
    return [tokens_of(prompt.messages, tokenizer)[-room:] for prompt in prompts]


def tokens_of(chat: list[dict[str, str]], tokenizer: "TokenizerLike") -> list[int]:
    # vLLM's own tokenizers, Mistral's among them, have a template in code and no such attribute.
    if not getattr(tokenizer, "chat_template", True):
        return list(tokenizer.encode("\n\n".join(message["content"] for message in chat)))
    options = {"tokenize": True, "add_generation_prompt": True, "return_dict": False}
    return list(tokenizer.apply_chat_template(chat, **options))


def ratio(sums: Sequence[float], counts: Sequence[int]) -> tuple[float, float]:
    """Return a mean and its standard error from sums over texts, within which tokens are alike."""
    mean, texts = sum(sums) / sum(counts), len(counts)
    scatter = math.hypot(*(total - mean * n for total, n in zip(sums, counts, strict=True)))
    return mean, scatter * math.sqrt(texts / (texts - 1)) / sum(counts) if texts > 1 else mean
