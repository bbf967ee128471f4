"""Tells a wrong answer from one that rounding has sent another way.

Two correct kernels part ways wherever the target's two likeliest tokens nearly tie, and nothing
after that point can be compared. So an answer is judged by the first token in which it differs.
"""

from collections.abc import Sequence

from vllm_accel.tools.tune.records import Outcome

RIVALS = 5
NEAR_TIE_NATS = 0.5
# Rounding can also tip a token to another expert, which moves its logits by more.
TOLERATED_SHARE = 0.1


def fault(outcome: Outcome, reference: Outcome) -> str | None:
    pairs = zip(outcome.answers, reference.answers, reference.near_ties, strict=True)
    wrong = sum(_is_wrong(*each) for each in pairs)
    if wrong <= TOLERATED_SHARE * len(outcome.answers):
        return None
    return f"its output is wrong for {wrong} of {len(outcome.answers)} prompts"


def most_trusted(plain: Sequence[Outcome]) -> Outcome:
    """Of trials without speculation, the first that most others agree with.

    So the default backend is the reference, unless it is the one that is wrong.
    """
    return max(plain, key=lambda reference: sum(not fault(each, reference) for each in plain))


def _is_wrong(answer: list[int], wanted: list[int], near_ties: list[list[int]]) -> bool:
    for token, expected, close in zip(answer, wanted, near_ties, strict=False):
        if token != expected:
            return token not in close
    return len(answer) != len(wanted)
