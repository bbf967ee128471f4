"""The ranking alone, with no vendor behind the candidates."""

import pytest

from vllm_accel.selection.options import BlockSizes, Candidate, Options, RequestedBackend
from vllm_accel.selection.ranking import choose, choose_both


@pytest.mark.parametrize(
    ("exactly", "block_size", "backend"),
    [((1,), None, "SECOND"), ((1, 64), 64, "FIRST"), ((1, 64), 16, "SECOND")],
)
def test_the_target_leaves_the_draft_a_block_size(exactly, block_size, backend):
    targets = Candidate("FIRST", (), BlockSizes(exactly, ())), Candidate("SECOND")
    drafts = (Candidate("DENSE", (), BlockSizes(multiples_of=(16,))),)
    target, draft = choose_both(
        Options("target", "a card", targets, block_size=block_size),
        Options("draft", "a card", drafts, block_size=block_size),
    )
    assert (target.backend, draft.findings) == (backend, ())


def test_a_very_long_name_is_cut_short():
    requested = (RequestedBackend("X" * 100_000, "it"),)
    choice = choose(Options("target", "a card", (Candidate("A"),), requested))
    [refusal] = choice.findings
    assert (choice.backend, refusal.id) == (None, "backend-unusable")
    assert len(refusal.message) < 300
