"""Runs the target with its new draft on prompts that training never saw, and prints acceptance."""

import argparse

from vllm_accel.tools import engines, workload

SPECULATIVE_TOKENS, NEW_TOKENS = 2, 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    arguments = parser.parse_args()

    settings = engines.arguments(arguments.target, ["--dtype=bfloat16", "--max-model-len=256"])
    length = {"num_speculative_tokens": SPECULATIVE_TOKENS}
    settings.speculative_config = engines.speculative(settings, arguments.draft) | length
    engine = engines.start(settings)
    prompts = workload.tokenize(workload.BUILT_IN, engine.get_tokenizer(), 256 - NEW_TOKENS)
    # Greedy text from a base model soon loops, and loops are easy to guess.
    for kind, penalty in (("greedy", 1.0), ("greedy, with repetition penalty 1.3", 1.3)):
        answers = engines.complete(engine, prompts, NEW_TOKENS, repetition_penalty=penalty)
        tokens = sum(len(answer.tokens) - 1 for answer in answers)
        print(f"Acceptance length, {kind}: {tokens / sum(each.steps for each in answers):.2f}")


if __name__ == "__main__":
    main()
