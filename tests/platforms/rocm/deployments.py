"""Ways to start an engine on the simulated card, and what each must compute."""

import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest

from tests.platforms.rocm import models
from tests.simulated.rocm_card.engine import serve
from tests.support.eagle3 import Eagle3
from tests.support.line import LINE, among

ROCM, TRITON, TRITON_MLA = "RocmAttentionBackend", "TritonAttentionBackend", "TritonMLABackend"
FA, UNIFIED = "AiterFlashAttentionBackend", "RocmAiterUnifiedAttentionBackend"
AITER_MLA = "AiterMLABackend"
EVERY_LINE = ("0.18", "0.23", "0.35")

DRAFT_TOKENS = 3
NEAR_TIE = 5e-3  # Of the draft's logits, which the engine computes in float16.
# vLLM would round MLA's weights to fp8 for AITER, and then give other tokens than transformers.
AITER = {"VLLM_ROCM_USE_AITER": "1", "VLLM_ROCM_USE_AITER_FP8BMM": "0"}
AITER |= {"VLLM_ROCM_USE_AITER_MOE": "0", "VLLM_ROCM_USE_AITER_CUSTOM_AR": "0"}  # No stand-ins.
# 0.23's first runner gives the draft a wrong token where a chunk ends: see the engine's tests.
UNCHUNKED_ON_0_23 = {"max_num_batched_tokens": 32} if LINE == "0.23" else {}

_drafts = tempfile.TemporaryDirectory()
_served = {}


@dataclass(frozen=True)
class Deployment:
    target: str
    draft: str | None = "dense"
    env: dict = field(default_factory=dict)
    args: dict = field(default_factory=dict)

    @property
    def checkpoints(self):
        return models.target(self.target), self.draft and _draft(self.target, self.draft)

    def serve(self, **options):
        if (key := repr((self, options))) not in _served:
            target, draft = self.checkpoints
            config = draft and draft.speculative_config(DRAFT_TOKENS)
            _served[key] = serve(target, config, self.args, self.env, **options)
        return _served[key]


def cases(name, *values, lines=EVERY_LINE, in_ci=()):
    """The case for pytest, if the installed line has it. Outside CI it is part of the survey."""
    marks = () if among(in_ci) else pytest.mark.survey
    return [pytest.param(*values, id=name, marks=marks)] if among(lines) else []


def without(name):
    """Return a `before` that leaves upstream's fault in place, with no rule knowing of that."""

    def skip_the_patch():
        from vllm_accel.patching.registry import registry

        [patch] = [patch for patch in registry().patches if patch.name == name]
        patch.needed = lambda _: False

    return skip_the_patch


def by_line(*values):
    return values[sum(line <= LINE for line in EVERY_LINE[1:])]


def assert_serves_rightly(deployment):
    """It gives transformers' tokens, and so would any draft: hence the check of each proposal."""
    served, (target, draft) = deployment.serve(), deployment.checkpoints
    assert served.error is None, served.error
    assert served.platform == "vllm_accel.platforms.rocm.platform"
    assert served.answers == target.answers
    reference, accepted = Eagle3.load(draft.path, target), set()
    for index, prompt in enumerate(target.prompts):
        text, states = target.tokens(index), target.states(index, draft.ids)
        known = len(prompt) + 1
        while known < len(text):
            proposal = served.proposals[index, known - len(prompt)]
            rows = reference.propose(text[:known], states[: known - 1], DRAFT_TOKENS)
            for logits, token in zip(rows, proposal, strict=True):
                assert logits.max() - logits[token] < NEAR_TIE, (index, known, proposal)
                if token != logits.argmax():
                    break  # Rounding broke a tie, and the two go on from different tokens.
            pairs = zip(proposal, text[known:], strict=False)
            right = [*(guess == token for guess, token in pairs), False].index(False)
            assert not any(
                (index, known - len(prompt) + n + 1) in served.proposals for n in range(right)
            )
            known += right + 1
            if known < len(text):
                accepted.add(right)
    assert min(accepted) < DRAFT_TOKENS  # Some step has had to forget rejected tokens.
    assert max(accepted) > 1


@cache
def _draft(target, name):
    return models.draft(Path(_drafts.name, target, name), models.target(target), name)
