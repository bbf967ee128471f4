"""Eagle3 in the real engine, against transformers and against a plain-torch draft."""

from types import SimpleNamespace

import pytest

from tests.proof import evidence
from tests.support import drafts, targets
from tests.support.isolated import isolated
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

THREE_TOKENS = {"tokens": 3}
AS_ANGELSLIM_SAYS = {"tokens": 2, "draft_tensor_parallel_size": 1}

# The target, the draft's style, the layers that its config names, and how to speculate.
# HunYuan MoE is in test_parallel.py.
CASES = [
    ("minimax-m2", "minimax", (1, 3, 6), THREE_TOKENS),
    ("hunyuan-dense", "angelslim", None, AS_ANGELSLIM_SAYS),
    ("deepseek-v3", "llama", (0, 4, 8), THREE_TOKENS),
    ("kimi-k25", "llama", None, THREE_TOKENS),
    ("kimi-k25", "mla-v2", (1, 3, 6), THREE_TOKENS),
    ("kimi-k25", "mla-v3", (8, 0, 4), THREE_TOKENS),
]
if LINE == "0.23":  # which has two model runners, and gives the second to none of those
    CASES.append(("llama", "llama", None, THREE_TOKENS))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: f"{case[0]}+{case[1]}")
def run(request, tmp_path_factory):
    name, style, ids, speculation = request.param
    target = targets.tiny(name)
    draft = drafts.draft(tmp_path_factory.mktemp("draft"), target, style, ids)
    found = isolated(evidence.gather, target, draft.speculative_config(**speculation))
    (seen,) = found.workers
    return SimpleNamespace(
        target=target, draft=draft, count=speculation["tokens"], answers=found.answers, seen=seen
    )


def test_greedy_tokens_equal_transformers(run):
    assert run.answers == run.target.answers


def test_captured_states_equal_transformers(run):
    evidence.assert_states_match(run.seen, run.target, run.draft)


def test_draft_logits_equal_plain_torch(run):
    evidence.assert_draft_logits_match(run.seen, run.target, run.draft, run.count)
