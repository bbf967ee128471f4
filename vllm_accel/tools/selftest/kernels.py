"""Our verify kernels alone: against torch, and timed beside vLLM's."""

from dataclasses import replace
from functools import partial

import torch

from vllm_accel.causes import first_line
from vllm_accel.kernels.interpreter import interpreting
from vllm_accel.kernels.verify import peers, problems, stopwatch
from vllm_accel.kernels.verify.launch import Card

TOKENS = 4
# The requests, and the context of each.
ON_A_CARD, IN_THE_INTERPRETER = (8, 8192), (1, 200)


def check(kernel: str) -> tuple[bool, str]:
    """Whether it is right, and the figures."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    device = torch.device(current_platform.device_type)
    if device.type == "cpu":
        from vllm_accel.platforms.host import interpreter

        interpreter.prepare()
    dense = problems.Shape(heads=8, kv_heads=1 if interpreting() else 2, size=128)
    shape = {
        "dense": dense,
        "window": replace(dense, size=64, window=128, sinks=True),
        "non-causal": replace(dense, causal=False),
        "MLA": problems.Shape(heads=16, kv_heads=1, size=512, rope=64),
    }[kernel]
    requests, context = IN_THE_INTERPRETER if interpreting() else ON_A_CARD
    card = Card.of(device)
    ragged = problems.random_problem(shape, [(TOKENS, context + 1), (0, 0), (1, 37)], device)
    ragged.solve(ragged.scratch(card), out := ragged.blank_output())
    error = problems.relative_error(out, ragged.reference()[0])
    detail = f"differs from torch by {error:.2g}"
    if error > problems.TOLERANCE[shape.dtype] or not shape.causal:
        return error <= problems.TOLERANCE[shape.dtype], detail

    even = problems.random_problem(shape, [(TOKENS, context)] * requests, device, unseen_value=0.0)
    out, clock = even.blank_output(), stopwatch.for_device(device, interpreting())
    ours = clock.seconds(clock.capture(partial(even.solve, even.scratch(card), out)))
    rivals = (
        [peers.triton_mla(decode_attention_fwd, even, out, card)]
        if shape.rope
        else [peers.triton_attn(unified_attention, even, out, split) for split in (False, True)]
    )
    try:
        theirs = f"{min(clock.seconds(clock.capture(each)) for each in rivals) * 1e6:,.0f}"
    except Exception as cause:  # That is no fault of our kernel's.
        theirs = f"none ({first_line(cause)})"
    where = ", in Triton's interpreter" if interpreting() else ""
    load = f"{requests} x {context:,} tokens{where}"
    return True, f"{detail}; microseconds for {load}: ours {ours * 1e6:,.0f}, vLLM's {theirs}"
