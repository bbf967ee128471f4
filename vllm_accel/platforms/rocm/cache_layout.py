"""Where a draft shares KV cache memory with its target, and each backend's order of axes there.

Beside windowed layers vLLM cuts the layers into groups, and the n-th layers of all groups share one
tensor. Until 0.25 it does not align their layouts, so two that differ overwrite each other.
"""

from math import ceil

from packaging.version import Version

from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import EVERY_RELEASE, Span

UNALIGNED = Span(fixed="0.25")
KEYS_THEN_VALUES = {
    "ROCM_ATTN": EVERY_RELEASE,
    "ROCM_AITER_FA": Span(fixed="0.23"),
    "ROCM_AITER_UNIFIED_ATTN": Span(fixed="0.23"),
}


def layout(backend: str, release: Version | None) -> str:
    apart = backend in KEYS_THEN_VALUES and release in KEYS_THEN_VALUES[backend]
    return "(2, blocks)" if apart else "(blocks, 2)"


def must_agree(setup: Setup, release: Version | None) -> bool:
    draft, target = setup.speculation.draft if setup.speculation else None, setup.target
    if draft is None or release not in UNALIGNED or not setup.hybrid_cache or target.mla:
        return False
    kinds = (target.text_fields.get("layer_types") or [])[: target.depth]
    full, windowed = kinds.count("full_attention"), kinds.count("sliding_attention")
    if not kinds and target.window:
        windowed = target.depth
    if draft.depth > 1:  # Some one of its layers is bound to share.
        return bool(windowed) and full + windowed == target.depth
    ours, theirs = (each.heads_on_a_rank(setup.parallel) for each in (draft, target))
    alike = (ours.kv, ours.size) == (theirs.kv, theirs.size)
    return bool(windowed) and full + windowed == target.depth and shares(full, windowed, alike)


def shares(full: int, windowed: int, alike: bool) -> bool:
    """Whether a draft of one layer shares its tensor. `alike` is for the target's KV shape."""
    if not alike:
        return True  # It is a group of its own, so every group has one layer.
    fewest, most = sorted((full + 1, windowed))
    size = most if most < 1.5 * fewest else fewest
    place, earlier_groups = divmod(full, ceil((full + 1) / size))
    return earlier_groups > 0 or ceil(windowed / ceil(windowed / size)) > place
