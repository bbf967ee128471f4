"""Why an engine cannot have lookup, or a window for its draft."""

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.methods import Source
from vllm_accel.methods.eagle import fields

SUGGESTED_WINDOWS = (256, 2048)


def to_lookup(setup: Setup) -> str | None:
    speculation = setup.speculation
    if speculation is None or not methods.used_by(speculation).has_draft:
        return "it works beside a draft, and this engine has none"
    if speculation.unpadded:
        return "disable_padded_drafter_batch keeps the sampled tokens off the device"
    if setup.watermarked:
        return "a copied token would carry no watermark"
    if speculation.samples_drafts and setup.sharded_sampling:
        return "batch-sharded sampling keeps a probabilistic draft's logits on other ranks"
    return None


def to_a_window(setup: Setup) -> str | None:
    speculation, method = setup.speculation, methods.used_by(setup.speculation)
    if not (speculation and speculation.draft) or method.source not in (Source.DRAFT, Source.HEAD):
        return "it is for an Eagle draft or an MTP head, and this engine has neither"
    if method.drafts_blocks:
        return "a block draft's windows are a part of its training"
    if speculation.draft.mla or fields.is_mla(speculation.draft_fields):
        return "the draft uses MLA, whose backends have no window"
    if speculation.draft.window and speculation.draft_windowed:
        return "the draft has a window of its own"
    if setup.parallel.decode_context > 1:
        return "decode context parallelism has no windows"
    if setup.target.window and not setup.hybrid_cache:
        return "without the hybrid KV cache manager, it would share a group with the target's own"
    return None
