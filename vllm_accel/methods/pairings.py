"""Pairings of a method with a target, or with the scheduler's sizes, that cannot work."""

from collections.abc import Iterator

from vllm_accel import methods
from vllm_accel.compat.configs import Model, Setup
from vllm_accel.compat.version import Span, vllm_release
from vllm_accel.findings import Finding, refusal

# A step in which no request has a draft reads the state of the step before's rejected tokens.
READS_STALE_STATE = Span(fixed="0.35")


def findings(setup: Setup, own_gdn: bool) -> Iterator[Finding]:
    """`own_gdn` is for a vendor whose Gated DeltaNet layers are not vLLM's."""
    method = methods.used_by(setup.speculation)
    looks_up = method.source is methods.Source.TEXT
    if looks_up and _has_gdn(setup.target) and vllm_release() in READS_STALE_STATE:
        yield refusal(
            "lookup-corrupts-state",
            f"On this vLLM, {method.name} corrupts the output of a target with Gated DeltaNet "
            "layers (https://github.com/vllm-project/vllm/issues/39273). Use vLLM 0.35, or "
            '"method": "mtp".',
            unconfirmed=own_gdn,
        )
    if (budget := setup.budget) and budget.reserved >= budget.tokens:
        least = budget.requests * (budget.slots + method.verify_length(budget.draft_length))
        yield refusal(
            "token-budget",
            f"Drafting reserves {budget.slots} tokens for each of {budget.requests} requests, "
            f"which leaves nothing of --max-num-batched-tokens {budget.tokens}. It must be at "
            f"least {budget.reserved + 1}, and {least} lets every request step. Or lower "
            "--max-num-seqs.",
        )


def _has_gdn(model: Model) -> bool:
    return model.recurrent and "linear_num_value_heads" in model.text_fields
