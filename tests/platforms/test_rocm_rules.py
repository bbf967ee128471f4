"""The rules alone, on releases and libraries that no simulated platform has."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from vllm_accel.compat.attention import Kind, Layer
from vllm_accel.compat.configs import Heads
from vllm_accel.platforms import catalog
from vllm_accel.platforms.rocm.card import judged
from vllm_accel.platforms.rocm.faults import Aiter, Conditions, known_faults
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Binding, Candidate, Options, RequestedBackend

AITER_MLA, TRITON_MLA = "ROCM_AITER_MLA", "TRITON_MLA"
DENSE = ("ROCM_ATTN", "ROCM_AITER_FA", "ROCM_AITER_UNIFIED_ATTN", "TRITON_ATTN")


def engine(card="mi355x", vllm="0.23.0", aiter="0.1.13", tokens=3):
    library = Aiter(installed=True, version=Version(aiter), enabled=True)
    release = vllm and Version(vllm)
    return Conditions(catalog.find(card).arch, release, library, tokens > 0, tokens + 1)


def choose(given, layer, candidates, *requested):
    candidates = tuple(judged(each, given, layer) for each in candidates)
    return ranking.choose(Options(layer.role, "the card", candidates, requested))


FP8 = {"cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("settings", "layer", "vetoed"),
    [
        *[({"tokens": k}, {"heads": 16}, k not in (1, 3, 7, 15)) for k in range(1, 16)],
        ({"tokens": 2, "card": "mi300x"}, {"heads": 16}, False),
        ({"tokens": 2, "vllm": "0.35.0"}, {"heads": 16}, False),
        ({"tokens": 2, "vllm": None}, {"heads": 16}, False),
        *[
            ({"aiter": "0.1.16.post2"}, {"heads": n, **FP8}, n in (32, 48))
            for n in (8, 16, 32, 48, 64)
        ],
        ({"aiter": "0.1.16.post2"}, {"heads": 32}, False),
        ({"aiter": "0.1.16.post2", "card": "mi300x"}, {"heads": 32, **FP8}, False),
        ({"aiter": "0.1.30"}, {"heads": 32, **FP8}, False),
        ({"tokens": 7, "vllm": "0.27.0"}, {"heads": 16, "causal": False, **FP8}, True),
        ({"tokens": 7, "vllm": "0.27.0"}, {"heads": 16, **FP8}, False),
        ({"tokens": 7, "card": "mi300x", "aiter": "0.1.21.post1"}, {"heads": 16}, True),
        ({"tokens": 7, "card": "mi300x"}, {"heads": 16}, False),
        *[({"vllm": "0.18.0"}, {"heads": n}, n in (2, 12, 256)) for n in (2, 8, 12, 128, 256)],
        *[({}, {"heads": n}, n in (12, 24)) for n in (2, 8, 12, 24, 256)],
        ({"vllm": "0.19.0"}, {"heads": 16}, False),
        ({"card": "mi250", "tokens": 0}, {"heads": 16}, True),
    ],
    ids=str,
)
def test_a_fault_holds_only_within_its_scope(settings, layer, vetoed):
    choice = choose(
        engine(**settings), Layer(Kind.MLA, **layer), map(Candidate, [AITER_MLA, TRITON_MLA])
    )
    assert choice.backend == (TRITON_MLA if vetoed else AITER_MLA)
    assert ("https://" in choice.reason) == vetoed


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("release", ["0.1.10.post2", "0.1.12"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_assembly_kernel_is_kept_to_its_head_size(head_size, release, shuffled):
    plain = engine(aiter=release, tokens=0)
    settings = replace(plain, aiter=replace(plain.aiter, shuffled_cache=shuffled))
    found = known_faults("ROCM_AITER_FA", settings, Layer(head_size=head_size))
    assert bool(found) == (shuffled and head_size != 128 and release != "0.1.12")


@pytest.mark.parametrize(
    ("backend", "vllm", "draft", "faulty"),
    [
        ("ROCM_AITER_FA", "0.35.0", Heads(64, 8, 128), False),
        ("ROCM_AITER_FA", "0.35.0", Heads(32, 4, 128), True),
        ("ROCM_AITER_FA", "0.18.0", Heads(32, 8, 64), True),
        ("TRITON_ATTN", "0.23.0", Heads(16, 4, 80), False),
        *[
            ("TRITON_ATTN", f"0.{n}.0", Heads(64, 8, 128), n in (18, 23, 24))
            for n in (18, 22, 23, 24, 25)
        ],
        *[("TRITON_ATTN", f"0.{n}.0", Heads(32, 8, 192), n < 34) for n in (23, 33, 34)],
    ],
    ids=str,
)
def test_a_draft_must_fit_scratch_memory_that_is_sized_from_the_target(
    backend, vllm, draft, faulty
):
    given = replace(engine(vllm=vllm), target=Heads(32, 8, 128), draft=draft)
    assert bool(known_faults(backend, given, Layer(role="draft"))) == faulty
    assert not known_faults(backend, given, Layer(role="target"))


@pytest.mark.parametrize(("vllm", "refused"), [("0.35.0", True), ("0.36.0", False), (None, False)])
def test_a_crash_is_certain_only_in_a_release_that_has_been_read(vllm, refused):
    given = engine(vllm=vllm)
    given = replace(given, aiter=replace(given.aiter, shuffled_cache=True))
    named = RequestedBackend("ROCM_AITER_FA", "it")
    choice = choose(given, Layer(), map(Candidate, DENSE), named)
    assert choice.backend == (None if refused else "ROCM_AITER_FA")
    assert "cannot verify draft tokens" in choice.findings[0].message


def test_a_faulty_backend_with_no_alternative_is_used_with_a_warning():
    choice = choose(engine(), Layer(Kind.MLA, heads=12), [Candidate(AITER_MLA)])
    assert choice.backend == AITER_MLA
    assert "try another parallel size" in choice.findings[0].message


def test_it_says_why_not_the_others():
    candidates = [Candidate(name, ("no sinks",) * (name == DENSE[1])) for name in DENSE]
    choice = choose(engine(), Layer(), candidates)
    assert choice.passed_over == (
        ("ROCM_ATTN", "verifies draft tokens through a prefill kernel"),
        ("ROCM_AITER_FA", "no sinks"),
    )


engines = st.builds(
    engine,
    card=st.sampled_from([each.name for each in catalog.DEVICES if each.vendor == "rocm"]),
    vllm=st.sampled_from(["0.18.0", "0.23.0", "0.29.1", "0.35.0", None]),
    tokens=st.integers(0, 8),
)
layers = st.builds(Layer, cache_dtype=st.sampled_from(["auto", "fp8", "fp8_e5m2"]))
verdicts = st.lists(st.booleans(), min_size=len(DENSE), max_size=len(DENSE)).filter(any)


@given(engines, layers, verdicts, st.sampled_from(["target", "draft"]), st.sampled_from(DENSE))
def test_properties_of_every_choice(engine, layer, verdicts, role, name):
    valid = [each for each, verdict in zip(DENSE, verdicts, strict=True) if verdict]
    sound = [each for each in valid if not known_faults(each, engine, layer)]
    candidates = tuple(Candidate(each, () if each in valid else ("no",)) for each in DENSE)
    layer = replace(layer, role=role)
    chosen = choose(engine, layer, candidates).backend
    assert chosen in (sound or valid)
    if not engine.has_draft and valid[0] in sound:
        assert chosen == valid[0]
    if engine.has_draft and set(sound) - {"ROCM_ATTN"}:
        assert chosen != "ROCM_ATTN"
    named = choose(engine, layer, candidates, RequestedBackend(name, "it", Binding.LENIENT))
    assert named.backend == (name if name in sound else chosen)
