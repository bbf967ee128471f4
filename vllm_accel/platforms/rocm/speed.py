"""Which of the supported backends suit speculation. docs/rocm.md has the evidence for each move."""

from vllm_accel.compat.attention import Layer
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.methods import Source
from vllm_accel.platforms.rocm.faults import Conditions

VERIFY_THROUGH_PREFILL = {"ROCM_ATTN": EVERY_RELEASE, "TRITON_MLA": Span(fixed="0.35")}
# A draft's later steps have one token, and lose ROCM_ATTN's decode kernel if it moves. Without
# AITER the first timing of that is https://github.com/vllm-project/recipes/pull/615, after 0.23.
DRAFT_TIMED_WITHOUT_AITER = Span(began="0.24")
UNIFIED = "ROCM_AITER_UNIFIED_ATTN"


def slowness(backend: str, given: Conditions, layer: Layer) -> str:
    releases = VERIFY_THROUGH_PREFILL.get(backend)
    slow = given.has_draft and releases is not None and given.vllm in releases
    # A block draft's one pass is shaped like a verify step. A whole model's passes are decodes.
    like_a_verify = layer.role == "target" or given.method.drafts_blocks
    small = given.method.source is not Source.MODEL
    timed = like_a_verify or (
        small and (given.aiter.enabled or given.vllm in DRAFT_TIMED_WITHOUT_AITER)
    )
    return "verifies draft tokens through a prefill kernel" if slow and timed else ""


def priority(backend: str, given: Conditions, layer: Layer) -> int:
    """0 keeps upstream's order, which has AITER's unified attention wherever AITER is installed."""
    if backend != UNIFIED:
        return 0
    wanted = given.aiter.unified_attention
    if wanted is False:
        return 1
    if not given.has_draft:
        return 0
    if not (given.aiter.enabled and (wanted or given.arch.startswith("gfx9"))):
        return 1  # Without AITER, and on RDNA, the evidence for a move is TRITON_ATTN's alone.
    # A draft is reported to be faster on it: https://github.com/vllm-project/vllm/pull/47882
    return -1 if layer.role == "draft" else 0
