"""Greedy output, aux states and every proposal, for each method on the host."""

import pytest
import torch

from tests.methods.pairs import LENGTH, pair
from tests.methods.serving import serve
from tests.support.isolated import isolated
from tests.support.line import LINE, among

pytestmark = pytest.mark.slow
LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}


def case(name, method, lines=("0.35", "0.23", "0.18"), in_ci=("0.35",)):
    marks = [pytest.mark.every_line, *([] if among(in_ci) else [pytest.mark.survey])]
    return [pytest.param(name, method, marks=marks, id=name)] if among(lines) else []


def proposals_of(reference):
    variants = reference["proposals"]
    return variants["raw" if "raw" in variants and LINE < "0.35" else "normed"]


def assert_proposals_are_the_references(served, reference):
    wanted = proposals_of(reference)
    found = [(known, draft[: len(wanted[str(known)])]) for known, draft in served.proposals]
    assert found == [(known, wanted[str(known)]) for known, _ in served.proposals]
    assert sum(len(draft) for _, draft in found) > 0.9 * LENGTH * len(found)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *case("mtp", "mtp", in_ci=("0.35", "0.18")),
        *case("mtp on Qwen3-Next", "mtp", ["0.35"]),
        *case("mtp on Qwen3.5", "qwen3_5_mtp", ["0.35"]),
        *case("eagle", None, in_ci=()),
        *case("parallel eagle3", "eagle3", ["0.23", "0.18"], in_ci=["0.23"]),  # 0.35 refuses it.
        *case("draft_model", "draft_model"),
        *case("dflash", None, ["0.35", "0.23"], in_ci=("0.35", "0.23")),
        *case("dflash, windowed", "dflash", ["0.35"]),
        *case("dspark", None, ["0.35"]),
    ],
)
def test_a_draft_gives_transformers_tokens_and_proposes_as_plain_torch(name, method):
    tiny = pair(name)
    method = method or ("eagle" if name == "eagle" else None)  # The rest is told from the draft.
    served = isolated(serve, tiny, tiny.speculative_config(method))
    assert served.answers == tiny.reference["answers"]
    assert_proposals_are_the_references(served, tiny.reference)
    accepted = set(served.accepted(tiny.reference))
    assert min(accepted) < 2 <= max(accepted), "steps should reject, and accept several"
    if ids := {"dflash": [6, 2, 8], "dflash, windowed": [2, 5], "dspark": [0, 4]}.get(name):
        rows = torch.tensor(served.states)
        for states in torch.load(tiny.folder / "states.pt"):
            wanted = torch.cat(list(states[ids, :-1]), dim=-1)
            nearest = rows[torch.cdist(wanted, rows).argmin(dim=1)]
            torch.testing.assert_close(nearest, wanted, rtol=0, atol=2e-4)


def looked_up(known):
    """What follows the longest earlier match: the last such on 0.35, and the first before it."""
    for size in range(LOOKUP["prompt_lookup_max"], LOOKUP["prompt_lookup_min"] - 1, -1):
        ends = [n for n in range(size, len(known)) if known[n - size : n] == known[-size:]]
        if ends:
            return known[ends[-1 if LINE >= "0.35" else 0] :][:LENGTH]
    return []


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *case("lookup", "ngram", in_ci=("0.35", "0.23")),
        *case("lookup on Qwen3-Next", "ngram", ["0.35"]),
    ],
)
def test_ngram_gives_transformers_tokens_and_copies_earlier_text(name, method):
    tiny = pair(name)
    served = isolated(serve, tiny, tiny.speculative_config(method, **LOOKUP))
    assert served.answers == tiny.reference["answers"]
    for known, draft in served.proposals:
        copied = looked_up(known)
        assert draft == copied + known[-1:] * (LENGTH - len(copied)) * (LINE >= "0.35")
    assert {0, 1} < set(served.accepted(tiny.reference))


@pytest.mark.parametrize(("name", "method"), case("lookup", "suffix", ["0.35"], in_ci=()))
def test_suffix_decoding_gives_transformers_tokens_from_earlier_text(name, method):
    """Earlier releases need the package arctic-inference for it."""
    tiny = pair(name)
    served = isolated(serve, tiny, tiny.speculative_config(method))
    assert served.answers == tiny.reference["answers"]
    assert max(served.accepted(tiny.reference)) > 1
    assert all(
        set(draft) <= {*known, *tiny.reference["answers"][0]} for known, draft in served.proposals
    )
