"""The tokens that a step yields, over whole conversations at their own temperatures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_accel.tools import engines, workload
from vllm_accel.tools.engines import Answer
from vllm_accel.tools.prompts import Prompt

if TYPE_CHECKING:
    from vllm.v1.engine.llm_engine import LLMEngine


@dataclass(frozen=True)
class Acceptance:
    length: float = 1.0
    error: float = 0.0
    """The standard error over conversations, as a share of the length."""
    longest_text: int = 0


def measure(
    engine: "LLMEngine", prompts: Sequence[Prompt], answer_len: int, greedy: list[Answer]
) -> Acceptance:
    """`greedy` has the first turns' answers at temperature 0, which need not be made again."""
    tokenizer, room = engine.get_tokenizer(), engine.model_config.max_model_len - answer_len
    messages = {place: prompt.messages for place, prompt in enumerate(prompts)}
    tokens, steps, longest, turn = [0] * len(prompts), [0] * len(prompts), 0, 0
    while messages:
        texts = [workload.tokens_of(each, tokenizer)[-room:] for each in messages.values()]
        temperatures = [prompts[place].temperature for place in messages]
        fresh = turn or any(temperatures)
        answers = engines.complete(engine, texts, answer_len, temperatures) if fresh else greedy
        for place, text, answer in zip(list(messages), texts, answers, strict=True):
            tokens[place] += len(answer.tokens) - 1
            steps[place] += answer.steps
            longest = max(longest, len(text) + len(answer.tokens))
            if turn == len(prompts[place].later):
                del messages[place]
                continue
            following = prompts[place].later[turn]
            said = following.answer or tokenizer.decode(answer.tokens, skip_special_tokens=True)
            messages[place] += [
                {"role": "assistant", "content": said},
                {"role": "user", "content": following.text},
            ]
        turn += 1
    if not sum(steps):
        return Acceptance(longest_text=longest)
    length = sum(tokens) / sum(steps)
    scatter = sum((made - length * taken) ** 2 for made, taken in zip(tokens, steps, strict=True))
    error = math.sqrt(scatter * len(prompts) / max(len(prompts) - 1, 1)) / sum(tokens)
    return Acceptance(length, error, longest)
