"""Our verify kernels alone: against torch, and timed beside vLLM's."""

from dataclasses import replace

import torch

from vllm_accel.causes import first_line

TOKENS = 4


def check(kernel: str) -> tuple[bool, str]:
    """Return whether the kernel is right, and its figures."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    from vllm_accel.kernels.interpreter import interpreting
    from vllm_accel.kernels.verify import launch, peers, problems, stopwatch

    device, interpreted = torch.device(current_platform.device_type), interpreting()
    if device.type == "cpu":
        from vllm_accel.platforms.host import interpreter

        interpreter.prepare()
    dense = problems.Shape(heads=8, kv_heads=1 if interpreted else 2, size=128)
    shape = {
        "dense": dense,
        "window": replace(dense, size=64, window=128, sinks=True),
        "non-causal": replace(dense, causal=False),
        "MLA": problems.Shape(heads=16, kv_heads=1, size=512, rope=64),
    }[kernel]
    gpu = launch.Gpu.from_device(device)
    requests, context = (1, 200) if interpreted else (8, 8192)
    ragged = problems.random_problem(shape, [(TOKENS, context + 1), (0, 0), (1, 37)], device)
    error = ragged.error(gpu)
    right, detail = error <= problems.TOLERANCE[shape.dtype], f"differs from torch by {error:.2g}"
    if not (right and shape.causal):
        return right, detail

    even = problems.random_problem(shape, [(TOKENS, context)] * requests, device, unseen_value=0.0)
    out, clock = even.blank_output(), stopwatch.timer(device)
    load = f"{requests} x {context:,} tokens" + " in Triton's interpreter" * interpreted
    detail += f"; {load} take {clock(even.launcher(gpu)) * 1e6:,.0f} us"
    rivals = (
        [peers.triton_mla(decode_attention_fwd, even, out, gpu)]
        if shape.rope
        else [peers.triton_attn(unified_attention, even, out, split) for split in (False, True)]
    )
    try:
        return True, f"{detail}, and {min(map(clock, rivals)) * 1e6:,.0f} us with vLLM's kernel"
    except Exception as cause:  # That is no fault of our kernel's.
        return True, f"{detail}, and vLLM's kernel did not run ({first_line(cause)})"
