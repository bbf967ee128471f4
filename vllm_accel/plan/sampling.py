"""Which of vLLM's lossless settings for sampled requests an engine could add."""

import json
from collections.abc import Iterator

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.version import Span
from vllm_accel.findings import Finding, note
from vllm_accel.plan.card import Card

# 0.23 has no block verification, and vllm-ascend 0.23 ignores a probabilistic draft.
SAMPLED_DRAFTS = Span(began="0.35")
# The most of the KV cache's room that a probabilistic draft's logits are worth.
LOGITS_SHARE = 0.05


def switches(setup: Setup, card: Card) -> dict[str, str]:
    """Return the lossless settings for sampled requests that the speculative config could add."""
    speculation, known = setup.speculation, (*methods.TRAINED, methods.MTP, methods.DRAFT_MODEL)
    if speculation is None or methods.used_by(speculation) not in known:
        return {}
    lossless = speculation.verification in ("standard", "block")
    if speculation.greedy_only or speculation.prefill_only or not lossless:
        return {}
    # Sharded sampling would cost lookup, and watermarking has chosen both settings already.
    if setup.sharded_sampling or setup.watermarked:
        return {}
    if setup.release not in SAMPLED_DRAFTS or not card.gains_from_sampled_drafts(setup):
        return {}
    added = {} if speculation.samples_drafts else {"draft_sample_method": "probabilistic"}
    # One token is no block, and the method is not proved for drafts that are trimmed as they run.
    if speculation.verification != "block" and speculation.tokens > 1 and not speculation.adaptive:
        added["rejection_sample_method"] = "block"
    return added


def advice(setup: Setup, card: Card, requests: int, cache_bytes: float | None) -> Iterator[Finding]:
    """Suggest those settings, unless they would take much of the room for the KV cache.

    Only `check` asks for this, since a server's log would repeat it at every start.
    """
    if not (setup.speculation and (added := switches(setup, card))):
        return
    if card.device.vendor == "host":  # There, sampling took more time than the tokens saved.
        return
    rows = 0 if setup.speculation.samples_drafts else requests * setup.speculation.tokens
    cost = rows * setup.target.vocab_size * (4 if setup.target.dtype == "float32" else 2)
    if cache_bytes is not None and cost > LOGITS_SHARE * cache_bytes:
        return
    memory = f" The draft's logits then take {cost / 2**20:,.0f} MiB on each device." * bool(cost)
    yield note(
        "sampling-suggested",
        "If requests have a temperature, more draft tokens may be accepted with "
        f"{json.dumps(added)[1:-1]} in the speculative config. The output's distribution stays "
        f"the same.{memory} To measure whether that pays, run vllm-accel tune.",
    )
