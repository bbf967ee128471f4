from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

from vllm_accel.compat.configs import Setup
from vllm_accel.patching import Consequence, Edits, Fix, Original, Span, probes


class DraftSamplingV1(Fix):
    """Makes model runner V1 honour `min_tokens` and `logprob_token_ids` in steps that verify a
    draft. It bans stop tokens for too long, and loses those log probabilities or dies of them.
    """

    module = "vllm.v1.sample.rejection_sampler"
    upstream = "https://github.com/vllm-project/vllm/blob/v0.33.0/vllm/v1/sample/sampler.py"
    releases = Span(fixed="0.34")
    without = Consequence.WRONG_OUTPUT
    precautionary = True

    def apply(self, module: ModuleType, edits: Edits) -> None:
        probes.expect_parameters(module.RejectionSampler.forward, "metadata", "sampling_metadata")
        # Not `forward`, which vllm-ascend overrides.
        edits.wrap(module.RejectionSampler, "__call__", _as_without_a_draft)

    def concerns(self, setup: Setup) -> bool:
        return setup.speculation is not None and not setup.runner_v2


def _as_without_a_draft(
    verify: Original, verifier: Any, drafts: Any, probabilities: Any, logits: Any, sampling: Any
) -> Any:
    with ExitStack() as step:
        for processor in sampling.logitsprocs.non_argmax_invariant:
            if getattr(processor, "min_toks", None):
                ban = partial(_ban_early_stops, processor, drafts.num_draft_tokens)
                step.enter_context(mock.patch.object(processor, "apply", ban))
        if ids := getattr(sampling, "logprob_token_ids", None):
            gather = partial(_gather_ids, verifier.sampler, ids, drafts.max_spec_len + 1)
            step.enter_context(mock.patch.object(verifier.sampler, "gather_logprobs", gather))
            sampling = replace(sampling, logprob_token_ids=None, max_num_logprobs=0)
        return verify(verifier, drafts, probabilities, logits, sampling)


def _ban_early_stops(processor: Any, drafted: list[int], bonus_logits: Any) -> Any:
    """Count the draft tokens too, since the bonus token follows all of them."""
    later = copy(processor)
    later.min_toks = {
        request: (least - drafted[request], *rest)
        for request, (least, *rest) in processor.min_toks.items()
    }
    return later.apply_with_spec_decode(bonus_logits, [1] * len(drafted))


def _gather_ids(
    sampler: Any, ids: dict[int, list[int]], width: int, logprobs: Any, _: int, tokens: Any
) -> Any:
    by_row = {row: ids[row // width] for row in range(len(tokens)) if row // width in ids}
    return sampler.gather_specific_token_logprobs(logprobs, by_row, tokens)
