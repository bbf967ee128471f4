"""Compares the kernels with torch on the user's own card, before they serve."""

from collections.abc import Iterator
from functools import cache

import torch

from vllm_accel.kernels.verify.launch import Card
from vllm_accel.kernels.verify.problems import TOLERANCE, Shape, random_problem, relative_error
from vllm_accel.log import get_logger

logger = get_logger(__name__)

_LONG_CONTEXT = 2501
_BATCH_SIZES = (2, 32, 256)  # They are merged in different ways.
_LSE_TOLERANCE = 1e-2


class SelfTestError(RuntimeError):
    def __init__(self, shape: Shape, card: Card, fault: str) -> None:
        name = "ACCEL_MLA" if shape.rope else "ACCEL_VERIFY"
        other = "TRITON_MLA" if shape.rope else "TRITON_ATTN"
        super().__init__(
            f"{name} failed its self-test on {card.arch}: {fault}.\n"
            f"The layer is {shape}.\n"
            f"To serve without it, choose {other} where you chose {name}."
        )


@cache
def self_test(
    shape: Shape,
    max_query_len: int,
    max_requests: int,
    device: torch.device,
    card: Card | None = None,
) -> None:
    """Run every tile that this layer can reach, and raise SelfTestError unless torch agrees."""
    card, tolerance, worst = card or Card.of(device), TOLERANCE[shape.dtype], 0.0
    for lengths in _batches(shape, card, max_query_len, max_requests):
        problem = random_problem(shape, lengths, device)
        expected, expected_lse = problem.reference()
        out = problem.blank_output()
        lse = torch.full_like(expected_lse, torch.nan).contiguous() if shape.rope else None
        try:
            problem.solve(problem.scratch(card), out, lse)
            error = relative_error(out, expected)
        except Exception as cause:
            raise SelfTestError(shape, card, f"the kernel did not run ({cause!r})") from cause
        batch = f"for {len(lengths)} requests of up to {lengths[0][0]} tokens"
        if error > tolerance:
            fault = f"{batch}, it differs from torch by {error:.2g}, over the {tolerance} allowed"
            raise SelfTestError(shape, card, fault)
        if lse is not None and not torch.allclose(lse, expected_lse, 0, _LSE_TOLERANCE):
            raise SelfTestError(shape, card, f"{batch}, its log-sum-exp differs from torch's")
        worst = max(worst, error)
    logger.info(
        "The verify kernel agrees with torch to %.1e on %s for %s.", worst, card.arch, shape
    )


def _batches(
    shape: Shape, card: Card, max_query_len: int, max_requests: int
) -> Iterator[list[tuple[int, int]]]:
    """For each tile and batch size: one long request, short ragged ones, and one of padding."""
    group = shape.heads // shape.kv_heads
    longest_query = {
        card.tile(shape.size, group * tokens): tokens for tokens in range(1, max_query_len + 1)
    }
    for tokens in longest_query.values():
        for requests in sorted({min(size, max_requests) for size in _BATCH_SIZES}):
            short = [(1 + i % tokens, tokens + 37 * i % 150) for i in range(requests - 1)]
            yield [(tokens, _LONG_CONTEXT), *short, (0, 0)]
