"""Means over tokens, with margins that allow for the tokens of one answer being alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

FEWEST_TEXTS = 4


@dataclass(frozen=True)
class Score:
    """One candidate's sums over one answer."""

    tokens: int
    cross_entropy: float
    right: int


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float
    """Half the width of the 95% interval."""


def cross_entropy(scores: Sequence[Score]) -> float:
    """In nats a token. States of the wrong layers can overflow float16, which ranks last."""
    mean = sum(each.cross_entropy for each in scores) / sum(each.tokens for each in scores)
    return math.inf if math.isnan(mean) else mean


def acceptance(scores: Sequence[Score]) -> Estimate:
    """The share of first draft tokens that a greedy target accepts."""
    return _per_token([each.right for each in scores], scores)


def excess(scores: Sequence[Score], over: Sequence[Score]) -> Estimate:
    """In cross-entropy, paired by text: far sharper than the margins of the two would suggest."""
    pairs = zip(scores, over, strict=True)
    return _per_token([one.cross_entropy - other.cross_entropy for one, other in pairs], scores)


def _per_token(sums: Sequence[float], scores: Sequence[Score]) -> Estimate:
    tokens, freedom = sum(each.tokens for each in scores), len(scores) - 1
    mean = sum(sums) / tokens
    residuals = [total - mean * each.tokens for total, each in zip(sums, scores, strict=True)]
    error = math.hypot(*residuals) * math.sqrt(len(scores) / freedom) / tokens
    student = 1.96 + 2.37 / freedom + 3.9 / freedom**2  # within 1% from three degrees up
    return Estimate(mean, student * error)
