"""The prompts that calibrate and tune measure on."""

from collections.abc import Sequence
from typing import Any

from vllm_accel.tools.prompts import Prompt

# Mixed, so that any first few of them span chat, code, sums and facts.
BUILT_IN = tuple(
    map(
        Prompt,
        (
            "Explain how a refrigerator keeps food cold.",
            "Write a Python function that merges two sorted lists, and explain it.",
            "A train covers 180 km in two and a half hours. What is its speed? Show the steps.",
            "Write a short story about a lighthouse keeper who finds a map.",
            "What were the main causes of the Industrial Revolution?",
            "Give me advice on preparing for my first job interview.",
            "What is the difference between a process and a thread?",
            "Write a polite letter to my landlord about a leaking roof.",
            "How do vaccines teach the body to fight a disease?",
            "Suggest a simple dinner for four people, with a recipe.",
            "Compare living in a large city with living in a village.",
            "Write an SQL query that finds the ten customers with the most orders.",
            "Why do prices rise when a central bank prints money?",
            "You are a museum guide. Welcome a group of children to the dinosaur hall.",
            "Solve 3x + 7 = 25, and say how to check the answer.",
            "Summarize the plot of Romeo and Juliet.",
            "How can a small business keep its data safe?",
            "Plan a week of exercise for someone who sits at a desk all day.",
            "Describe the water cycle to a ten-year-old.",
            "What should I consider before adopting a dog?",
            "Explain what recursion is, with an example in JavaScript.",
            "Is it ever right to tell a lie? Give arguments on both sides.",
            "Write a product description for a waterproof backpack.",
            "How does a search engine decide which pages to show first?",
        ),
    )
)


def tokenize(prompts: Sequence[Prompt], tokenizer: Any, longest: int) -> list[list[int]]:
    """In the model's chat template, if it has one. A long prompt keeps its end."""
    return [tokens_of(prompt.messages, tokenizer)[-longest:] for prompt in prompts]


def tokens_of(messages: list[dict[str, str]], tokenizer: Any) -> list[int]:
    # vLLM's own tokenizers, Mistral's among them, have a template in code and no such attribute.
    if not getattr(tokenizer, "chat_template", True):
        return list(tokenizer.encode("\n\n".join(each["content"] for each in messages)))
    tokens = tokenizer.apply_chat_template(
        messages, tokenize=True, add_generation_prompt=True, return_dict=False
    )
    return list(tokens)
