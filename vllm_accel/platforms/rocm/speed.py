"""Which of the supported backends suit speculation. This rests on source and users' reports."""

from vllm_accel.compat.attention import Layer
from vllm_accel.compat.version import EVERY_RELEASE, Span
from vllm_accel.platforms.rocm.faults import Conditions

VERIFY_THROUGH_PREFILL = {"ROCM_ATTN": EVERY_RELEASE, "TRITON_MLA": Span(fixed="0.35")}
UNIFIED = "ROCM_AITER_UNIFIED_ATTN"


def slowness(backend: str, given: Conditions) -> str:
    releases = VERIFY_THROUGH_PREFILL.get(backend)
    slow = given.has_draft and releases is not None and given.vllm in releases
    return "verifies draft tokens through a prefill kernel" if slow else ""


def priority(backend: str, given: Conditions, layer: Layer) -> int:
    """vLLM lists AITER's unified attention when AITER is merely installed."""
    if backend != UNIFIED:
        return 0
    wanted = given.aiter.unified_attention
    if wanted is None:
        wanted = given.arch.startswith("gfx9")  # On RDNA it is unproven.
    if not (given.aiter.enabled and wanted):
        return 1
    # Acceptance is reported to hold up on it: https://github.com/vllm-project/vllm/pull/47854
    return -1 if layer.role == "draft" and given.has_draft else 0
