"""Which engines can vary their draft length, and among which lengths."""

from vllm_accel import methods
from vllm_accel.compat.configs import Setup
from vllm_accel.compat.lengths import RELEASES
from vllm_accel.plan.card import Card

# Each length has graphs of its own, which cost memory, start-up time and, on Ascend, streams.
MOST_LENGTHS = 5


def candidates(ceiling: int) -> tuple[int, ...]:
    """Return the lengths to choose among: 0, the ceiling, and a few in equal ratios between."""
    last = min(ceiling, MOST_LENGTHS - 1)
    return tuple(max(i, round((ceiling + 1) ** (i / last)) - 1) for i in range(last + 1))


def why_fixed(setup: Setup, card: Card) -> str | None:
    speculation, parallel = setup.speculation, setup.parallel
    if speculation is None or not methods.used_by(speculation).varies_length:
        return "it needs a draft, an MTP head, ngram or suffix decoding"
    if not RELEASES.may_include(setup.release):
        return "it needs vLLM 0.35 or later, whose graphs it uses for each length"
    if speculation.scheduled:
        return "your num_speculative_tokens_per_batch_size chooses the length"
    if speculation.adaptive:
        return "enable_adaptive_verification already trims the drafts"
    if speculation.prefill_only:
        return "this prefill node verifies no draft tokens"
    if parallel.pipeline > 1:
        return "a step that overlaps with others in pipeline stages cannot be timed"
    if setup.specialised_decode:
        return "the model's specialised decode (--monokernel) needs one length"
    if setup.ranks_in_step and not setup.ranks_meet:
        return (
            "data-parallel ranks cannot agree on a length under elastic expert parallelism, fault "
            "tolerance or an external launcher"
        )
    return card.why_fixed_length(setup)
