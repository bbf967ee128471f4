"""Tells a wrong answer from one that rounding has sent another way.

Two correct kernels part ways wherever the target's two likeliest tokens nearly tie, and nothing
after that point can be compared. So an answer is judged by the first token in which it differs.
"""

import math
from collections.abc import Mapping

from vllm_accel.tools.tune.records import Measurement, Setting

# In nats. Noise of one bfloat16 step in SmolLM2's attention moved the gap between its two likeliest
# tokens by up to 0.4. With fp8 activations, it tipped tokens that were up to 1 apart.
NEAR_TIE, COARSE_NEAR_TIE = 0.75, 2.0


def wrong_settings(trials: Mapping[Setting, Measurement]) -> dict[Setting, str]:
    """Say why each setting is wrong that gave a wrong answer, or shares backends with one that did.

    The reference is the first trial of plain decoding that most others agree with. So it is the
    default backend's, unless that is outvoted.
    """
    plain = [trial for setting, trial in trials.items() if not setting.draft_length]
    reference = min(plain, key=lambda one: sum(bool(wrong_answers(other, one)) for other in plain))
    wrong = {
        setting: f"its output is wrong for {count} of {len(trial.answers)} prompts"
        for setting, trial in trials.items()
        if (count := wrong_answers(trial, reference))
    }
    # A server uses a stored backend with any draft length, window or lookup.
    suspects = {
        setting: f"its output is wrong with draft length {culprit.drafting}"
        for culprit in wrong
        for setting in trials
        if setting.draft_length and setting.backend == culprit.backend
        if culprit.method in ("", setting.method)
        if culprit.draft_backend in (None, setting.draft_backend)
    }
    return suspects | wrong


def wrong_answers(trial: Measurement, reference: Measurement) -> int:
    """Count the answers that depart from the reference's by more than rounding explains."""
    gaps = map(_departure, trial.answers, reference.answers, reference.logprobs)
    return sum(gap > (COARSE_NEAR_TIE if reference.coarse else NEAR_TIE) for gap in gaps)


def _departure(answer: list[int], wanted: list[int], logprobs: list[dict[int, float]]) -> float:
    """Return how much less likely the first token that differs was for the reference, in nats."""
    for token, expected, likeliest in zip(answer, wanted, logprobs, strict=False):
        if token != expected:
            return likeliest[expected] - likeliest.get(token, -math.inf)
    return 0 if len(answer) == len(wanted) else math.inf
