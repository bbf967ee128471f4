"""Compares the kernels with torch on the user's own card, before they serve."""

from collections.abc import Iterator
from functools import cache

import torch

from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import (
    TOLERANCE,
    Problem,
    Shape,
    random_problem,
    relative_error,
)
from vllm_accel.log import get_logger

logger = get_logger(__name__)

_LONG_CONTEXT = 2501
_BATCH_SIZES = (2, 32, 256)  # They are merged in different ways.
_LSE_TOLERANCE = 1e-2


class SelfTestError(RuntimeError):
    """A kernel is wrong on this card, or does not run."""


@cache
def self_test(
    shape: Shape, max_query_len: int, max_requests: int, device: torch.device, card: Gpu
) -> None:
    """Run every tile that this layer can reach, and raise SelfTestError unless torch agrees."""
    name, other = ("ACCEL_MLA", "TRITON_MLA") if shape.rope else ("ACCEL_VERIFY", "TRITON_ATTN")
    for lengths in _batches(shape, card, max_query_len, max_requests):
        if fault := _fault(random_problem(shape, lengths, device), card):
            raise SelfTestError(
                f"{name} failed its self-test on {card.arch}: {fault}.\n"
                f"The batch: {len(lengths)} requests, up to {lengths[0][0]} tokens, {shape!r}.\n"
                f"To serve without it, choose {other} where you chose {name}."
            )
    logger.info("%s agrees with torch on %s, for %s.", name, card.arch, shape)


def _fault(problem: Problem, card: Gpu) -> str | None:
    (expected, expected_lse), out = problem.reference(), problem.blank_output()
    is_mla = problem.query_rope is not None
    lse = torch.full_like(expected_lse, torch.nan).contiguous() if is_mla else None
    try:
        problem.solve(problem.scratch(card), out, lse)
        error = relative_error(out, expected)
    except Exception as cause:
        return f"the kernel did not run ({cause!r})"
    if error > TOLERANCE[out.dtype]:
        return f"it differs from torch by {error:.2g}, over the {TOLERANCE[out.dtype]} allowed"
    right = lse is None or torch.allclose(lse, expected_lse, 0, _LSE_TOLERANCE)
    return None if right else "its log-sum-exp differs from torch's"


def _batches(
    shape: Shape, card: Gpu, max_query_len: int, max_requests: int
) -> Iterator[list[tuple[int, int]]]:
    """For each tile and batch size, make one long request, short ragged ones, and padding."""
    group, lengths = shape.heads // shape.kv_heads, range(1, max_query_len + 1)
    for tokens in card.longest_queries(shape.size, group, lengths).values():
        for requests in sorted({min(size, max_requests) for size in _BATCH_SIZES}):
            short = [(1 + i % tokens, tokens + 37 * i % 150) for i in range(requests - 1)]
            yield [(tokens, _LONG_CONTEXT), *short, (0, 0)]
