"""Limits of Ascend's chips that vllm-ascend meets only after the weights have loaded."""

from collections.abc import Iterator

from vllm_accel.selection.facts import Engine, Kind, Layer

# vllm-ascend's attention builders assert that a request has at most 16 query tokens.
MAX_SPECULATIVE_TOKENS = 15
WITHOUT_THAT_LIMIT = "ASCEND_FA3"


def exceeded_limits(engine: Engine, backend: str, layers: dict[str, Layer]) -> Iterator[str]:
    """Each limit that the configuration exceeds, with the way out.

    `backend` is the target's, and `layers` has one for the "target" and perhaps the "draft".
    """
    tokens = engine.verify_length - 1
    if tokens > MAX_SPECULATIVE_TOKENS and backend != WITHOUT_THAT_LIMIT:
        yield (
            f"num_speculative_tokens is {tokens}, but Ascend's fused attention verifies at most "
            f"{MAX_SPECULATIVE_TOKENS}. Set it to {MAX_SPECULATIVE_TOKENS} or fewer."
        )
    if engine.device.arch != "310P":
        return
    if in_bfloat16 := [role for role, layer in layers.items() if layer.dtype == "bfloat16"]:
        yield (
            f"The {' and the '.join(in_bfloat16)} would run in bfloat16, which an Ascend 310P "
            "does not have. Pass --dtype float16."
        )
    for role, layer in layers.items():
        if layer.kind is not Kind.DENSE:
            yield (
                f"The {role} uses MLA, for which an Ascend 310P has no backend. "
                f"Use an A2 or a later chip, or a {role} with ordinary attention."
            )
