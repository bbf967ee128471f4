"""The ranking alone, with no vendor behind the candidates."""

from dataclasses import replace

import pytest

from vllm_accel.selection.options import (
    Binding,
    BlockSizes,
    Candidate,
    Fault,
    Options,
    RequestedBackend,
)
from vllm_accel.selection.ranking import beside, choose, possible


@pytest.mark.parametrize(
    ("exactly", "block_size", "backend"),
    [((1,), None, "SECOND"), ((1, 64), 64, "FIRST"), ((1, 64), 16, "SECOND")],
)
def test_the_target_leaves_the_draft_a_block_size(exactly, block_size, backend):
    targets = Candidate("FIRST", (), BlockSizes(exactly, ())), Candidate("SECOND")
    drafts = (Candidate("DENSE", (), BlockSizes(multiples_of=(16,))),)
    draft = Options("draft", "a card", drafts, block_size=block_size)
    target = Options("target", "a card", targets, block_size=block_size)
    assert choose(beside(target, possible(draft))).backend == backend


def test_the_target_keeps_a_slow_default_if_the_draft_has_nothing_sound_beside_another():
    targets = Candidate("SLOW", layout="a", slow="is slow"), Candidate("FAST", layout="b")
    sound, faulty = (
        Candidate("SLOW", layout="a"),
        Candidate("FAST", layout="b", faults=(Fault("fails"),)),
    )
    options = Options("target", "a card", targets)
    assert choose(beside(options, [sound, faulty])).backend == "SLOW"
    assert choose(beside(options, [sound, replace(faulty, faults=())])).backend == "FAST"


@pytest.mark.parametrize(("seen", "backend"), [(True, "NARROW"), (False, "WIDE")])
def test_unseen_layers_keep_every_block_size_of_the_default(seen, backend):
    sixteens = BlockSizes(multiples_of=(16,))
    candidates = (
        Candidate("DEFAULT", (), sixteens, slow="is slow"),
        Candidate("NARROW", (), BlockSizes((16, 32), ())),
        Candidate("WIDE", (), sixteens),
    )
    assert choose(Options("target", "a card", candidates, all_layers_seen=seen)).backend == backend


@pytest.mark.parametrize(
    ("binding", "fatal", "backend", "found"),
    [
        (Binding.STRICT, False, "NAMED", ["backend-fault"]),
        (Binding.STRICT, True, None, ["backend-unusable"]),
        (Binding.LENIENT, False, "OTHER", ["backend-ignored"]),
        (Binding.LENIENT, True, "OTHER", ["backend-ignored"]),
        (Binding.INHERITED, False, "OTHER", []),
    ],
)
def test_how_a_name_fares_against_a_fault(binding, fatal, backend, found):
    candidates = Candidate("OTHER"), Candidate("NAMED", faults=(Fault("crashes", fatal=fatal),))
    choice = choose(
        Options("target", "a card", candidates, (RequestedBackend("NAMED", "it", binding),))
    )
    assert (choice.backend, [each.id for each in choice.findings]) == (backend, found)
    assert all("crashes" in each.message for each in choice.findings)


def test_a_very_long_name_is_cut_short():
    requested = (RequestedBackend("X" * 100_000, "it"),)
    choice = choose(Options("target", "a card", (Candidate("A"),), requested))
    [refusal] = choice.findings
    assert (choice.backend, refusal.id) == (None, "backend-unusable")
    assert len(refusal.message) < 300
