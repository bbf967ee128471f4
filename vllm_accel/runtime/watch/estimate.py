"""What a draft token costs, by the models' shapes, where nothing has been measured.

At light load a pass costs what its weights take to read. Load only raises the break-even, so a
draft that is under this estimate loses time on most servers.
"""

from dataclasses import dataclass

from vllm_accel import methods
from vllm_accel.compat.configs import Model, Speculation

# As shares of a plain step: a pass's launches and sampling, and one more token to verify. Together
# they are what the demo's model shows on the host, beyond its draft's weights.
PASS_OVERHEAD, VERIFIED_TOKEN = 0.06, 0.03


@dataclass(frozen=True)
class Estimate:
    one_pass: float
    in_one_pass: bool = False
    """Whether a pass drafts all of a step's tokens."""

    def break_even(self, length: float) -> float:
        return 1 + self.one_pass * (1 if self.in_one_pass else length) + VERIFIED_TOKEN * length


def estimate_cost(speculation: Speculation) -> Estimate | None:
    """Return None without a draft: what ngram costs depends on how often it proposes."""
    target, draft, method = speculation.target, speculation.draft, methods.used_by(speculation)
    if draft is None or not method.has_draft or not (target.depth and target.hidden_size):
        return None
    # A head's config is its target's, layers and all.
    depth = 1 if method is methods.MTP else draft.depth
    share = _read_in_a_pass(draft, depth) / _read_in_a_pass(target, target.depth)
    return Estimate(share + PASS_OVERHEAD, method.drafts_in_one_pass(speculation))


def _read_in_a_pass(model: Model, depth: int) -> int:
    """Count the parameters, with only the experts that one token takes."""
    fields, width = model.text_fields, model.hidden_size

    def number(*names: str) -> int:
        return next((fields[name] for name in names if isinstance(fields.get(name), int)), 0)

    inner = number("intermediate_size") or 4 * width
    if model.experts:
        taken = number("num_experts_per_tok", "moe_topk", "top_k") + number("n_shared_experts")
        inner = max(taken, 1) * (number("moe_intermediate_size") or inner)
    attention = (
        4 * width if model.mla else 2 * model.head_size * ((model.heads or 0) + model.kv_heads)
    )
    return width * (
        depth * (attention + 3 * inner) + (number("draft_vocab_size") or model.vocab_size)
    )
