"""Which of the supported backends suit Eagle3 on ROCm. This rests on source and users' reports."""

from vllm_accel.platforms.rocm.faults import Span
from vllm_accel.selection.facts import Engine

VERIFY_THROUGH_PREFILL = {
    "ROCM_ATTN": Span(),
    "TRITON_MLA": Span(fixed="0.35"),
}
# Acceptance is reported to hold up on it: https://github.com/vllm-project/vllm/pull/47854
FOR_DRAFTS = "ROCM_AITER_UNIFIED_ATTN"


def verifies_slowly(backend: str, engine: Engine) -> bool:
    releases = VERIFY_THROUGH_PREFILL.get(backend)
    return engine.eagle3 and releases is not None and engine.vllm in releases


def switched_off(backend: str, engine: Engine) -> bool:
    """vLLM lists AITER's unified attention when AITER is merely installed."""
    if backend != "ROCM_AITER_UNIFIED_ATTN":
        return False
    wanted = engine.aiter.unified_attention
    if wanted is None:
        wanted = engine.device.arch.startswith("gfx9")  # On RDNA it is unproven.
    return not (engine.aiter.enabled and wanted)
