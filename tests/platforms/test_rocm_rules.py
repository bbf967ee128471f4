"""The rules alone, on releases and libraries that no simulated platform has."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from tests.plan import made_up
from vllm_accel.compat.attention import Kind, Layer
from vllm_accel.plan.backends import without_their_fixes
from vllm_accel.plan.facts import Facts
from vllm_accel.plan.plan import Plan
from vllm_accel.platforms import catalog
from vllm_accel.platforms.rocm.card import RocmCard
from vllm_accel.platforms.rocm.chips import with_arch
from vllm_accel.platforms.rocm.rules import Aiter
from vllm_accel.selection import ranking
from vllm_accel.selection.options import Binding, Candidate, Options, RequestedBackend

AITER_MLA, TRITON_MLA = "ROCM_AITER_MLA", "TRITON_MLA"
ROCM, FA, UNIFIED, TRITON = DENSE = (
    "ROCM_ATTN",
    "ROCM_AITER_FA",
    "ROCM_AITER_UNIFIED_ATTN",
    "TRITON_ATTN",
)
FP8 = {"cache_dtype": "fp8"}


@dataclass
class Engine:
    card: str = "mi355x"
    vllm: str | None = "0.23.0"
    aiter: str | None = "0.1.13"
    tokens: int = 3
    shuffled: bool = False
    draft: dict = field(default_factory=dict)
    setup: dict = field(default_factory=dict)

    def judge(self, candidate, layer):
        aiter = Aiter(True, self.aiter and Version(self.aiter), True, shuffled_cache=self.shuffled)
        speculation = made_up.speculation(tokens=self.tokens, draft=made_up.model(**self.draft))
        setup = replace(
            made_up.setup(speculation),
            speculation=speculation if self.tokens else None,
            release=self.vllm and Version(self.vllm),
            **self.setup,
        )
        return RocmCard(self.device, aiter=aiter).judge(candidate, layer, setup)

    @property
    def device(self):
        return with_arch(self.card) if self.card.startswith("gfx") else catalog.find(self.card)

    def faults(self, backend, layer):
        return self.judge(Candidate(backend), layer).faults

    def choose(self, layer, backends, named=None, binding=Binding.STRICT):
        candidates = (Candidate(one) if isinstance(one, str) else one for one in backends)
        judged = tuple(self.judge(candidate, layer) for candidate in candidates)
        requested = (RequestedBackend(named, "a flag", binding),) if named else ()
        known = self.device.known
        return ranking.choose(Options(layer.role, "the card", judged, requested, has_rules=known))


@pytest.mark.parametrize(
    ("settings", "layer", "vetoed"),
    [
        *[({"tokens": k}, {"heads": 16}, k not in (1, 3, 7, 15)) for k in range(1, 16)],
        ({"tokens": 2, "card": "mi300x"}, {"heads": 16}, False),
        ({"tokens": 2, "vllm": "0.35.0"}, {"heads": 16}, False),
        ({"tokens": 2, "vllm": None}, {"heads": 16}, True),
        *[
            ({"aiter": "0.1.16.post2"}, {"heads": n, **FP8}, n in (32, 48))
            for n in (8, 16, 32, 48, 64)
        ],
        ({"aiter": "0.1.16.post2"}, {"heads": 32}, False),
        ({"aiter": "0.1.16.post2", "card": "mi300x"}, {"heads": 32, **FP8}, False),
        ({"aiter": "0.1.30"}, {"heads": 32, **FP8}, False),
        ({"aiter": None}, {"heads": 32, **FP8}, True),
        ({"aiter": None}, {"heads": 32}, False),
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
    choice = Engine(**settings).choose(Layer(Kind.MLA, **layer), [AITER_MLA, TRITON_MLA])
    assert choice.backend == (TRITON_MLA if vetoed else AITER_MLA)
    assert ("https://" in choice.reason) == vetoed


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("release", ["0.1.10.post2", "0.1.12", None])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_assembly_kernel_is_kept_to_its_head_size(head_size, release, shuffled):
    faults = Engine(aiter=release, tokens=0, shuffled=shuffled).faults(
        FA, Layer(head_size=head_size)
    )
    assert bool(faults) == (shuffled and head_size != 128 and release != "0.1.12")


@pytest.mark.parametrize(
    ("backend", "vllm", "draft", "faulty"),
    [
        (FA, "0.35.0", (64, 8, 128), False),
        (FA, "0.35.0", (32, 4, 128), True),
        (FA, "0.18.0", (32, 8, 64), True),
        (TRITON, "0.23.0", (16, 4, 80), False),
        *[(TRITON, f"0.{n}.0", (64, 8, 128), n in (18, 23, 24)) for n in (18, 22, 23, 24, 25)],
        *[(TRITON, f"0.{n}.0", (32, 8, 192), n < 34) for n in (23, 33, 34)],
    ],
    ids=str,
)
def test_a_draft_must_fit_scratch_memory_that_is_sized_from_the_target(
    backend, vllm, draft, faulty
):
    shape = dict(zip(("heads", "kv_heads", "head_size"), draft, strict=True))
    engine = Engine(vllm=vllm, draft=shape)
    assert bool(engine.faults(backend, Layer(role="draft"))) == faulty
    assert not engine.faults(backend, Layer(role="target"))


def test_a_backend_that_vllm_does_not_list_serves_where_the_listed_one_is_wrong():
    backends = TRITON, Candidate(ROCM, automatic=False)
    draft = Layer(role="draft")
    assert Engine(vllm="0.18.0").choose(draft, backends).backend == TRITON
    choice = Engine(vllm="0.18.0", draft={"heads": 64}).choose(draft, backends)
    assert (choice.backend, choice.findings, choice.default_is_wrong) == (ROCM, (), True)


@pytest.mark.parametrize(
    ("backend", "vllm", "settings", "wrong"),
    [
        *[(FA, vllm, {}, vllm != "0.19.0") for vllm in ("0.18.1", "0.19.0", None)],
        (FA, "0.18.0", {"chunked_prefill": False}, False),
        (FA, "0.18.0", {"chunked_prefill": False, "prefix_caching": True}, True),
        *[(ROCM, vllm, {}, vllm != "0.21.0") for vllm in ("0.20.2", "0.21.0", None)],
        (ROCM, "0.20.2", {"block_size": 64}, False),
    ],
)
@pytest.mark.parametrize("card", ["mi300x", "gfx1030"])
def test_a_cache_beside_mamba_layers_is_never_misread(card, backend, vllm, settings, wrong):
    hybrid = {"target": made_up.model(recurrent=True), "prefix_caching": False}
    engine = Engine(card, vllm, tokens=0, setup=hybrid | {"chunked_prefill": True} | settings)
    choice = engine.choose(Layer(), [backend, TRITON])
    assert (choice.backend, choice.default_is_wrong) == (TRITON if wrong else backend, wrong)
    for alone in (engine.choose(Layer(), [backend]), engine.choose(Layer(), DENSE, backend)):
        assert [finding.severity for finding in alone.findings] == ["refusal"] * wrong
        assert alone.backend == (None if wrong else backend)
        assert ("cannot be read" in str(alone.findings)) == (vllm is None)


@pytest.mark.parametrize(
    ("missing", "settings", "backend"),
    [
        ([], {}, AITER_MLA),
        (["aiter-mla-verify"], {"graph_mode": "NONE"}, TRITON_MLA),
        (["aiter-mla-verify"], {"graph_mode": "PIECEWISE"}, TRITON_MLA),
        (["aiter-mla-verify"], {"graph_mode": "FULL_AND_PIECEWISE"}, TRITON_MLA),
        (["aiter-mla-verify", "triton-mla-lengths"], {"async_scheduling": False}, TRITON_MLA),
        (["aiter-mla-verify", "triton-mla-lengths"], {"async_scheduling": True}, None),
    ],
)
def test_a_backend_is_not_used_where_it_is_wrong_without_a_missing_fix(missing, settings, backend):
    settings = settings | {"missing_fixes": frozenset(missing)}
    layer, backends = Layer(Kind.MLA, heads=16), [AITER_MLA, TRITON_MLA]
    choice = Engine(setup=settings).choose(layer, backends)
    assert choice.backend == backend
    assert ("--no-async-scheduling" in str(choice.findings)) == (backend is None)
    assert Engine(tokens=0, setup=settings).choose(layer, backends).backend == AITER_MLA


@pytest.mark.parametrize(("window", "backend"), [(None, ROCM), (128, TRITON)])
def test_rocm_attn_serves_no_window_without_its_fix(window, backend):
    setup = {
        "missing_fixes": frozenset(["rocm-attn-window"]),
        "target": made_up.model(window=window),
    }
    assert Engine(tokens=0, setup=setup).choose(Layer(), [ROCM, TRITON]).backend == backend


@pytest.mark.parametrize("vllm", ["0.35.0", "0.36.0", "1.0.0", None])
def test_a_certain_crash_is_refused_in_every_release_whose_version_can_be_read(vllm):
    choice = Engine(vllm=vllm, shuffled=True).choose(Layer(), DENSE, FA)
    assert choice.backend == (None if vllm else FA)
    assert "cannot verify draft tokens" in choice.findings[0].message


def test_a_backend_that_may_crash_and_has_no_alternative_is_used_with_a_warning():
    choice = Engine().choose(Layer(Kind.MLA, heads=12), [AITER_MLA])
    assert choice.backend == AITER_MLA
    assert "Try another --tensor-parallel-size." in choice.findings[0].message


def test_it_says_why_not_the_others():
    choice = Engine().choose(Layer(), [ROCM, Candidate(FA, ("no sinks",)), UNIFIED, TRITON])
    assert choice.passed_over == (
        (ROCM, "verifies draft tokens through a prefill kernel"),
        (FA, "no sinks"),
    )


@pytest.mark.parametrize(
    ("method", "tokens", "heads", "backend"),
    [
        *[("dflash", k, 16, TRITON_MLA if k == 1 else AITER_MLA) for k in (1, 2)],
        *[("dspark", k, 8, TRITON_MLA if k == 2 else AITER_MLA) for k in (1, 2, 3)],
        ("dspark", 2, 32, AITER_MLA),
    ],
)
def test_a_block_of_two_tokens_is_kept_from_aiters_fp8_kernel(method, tokens, heads, backend):
    setup = made_up.setup(made_up.speculation(method=method, tokens=tokens))
    card = RocmCard(catalog.find("mi355x"), aiter=Aiter(True, Version("0.1.21"), True))
    layer = Layer(Kind.MLA, heads=heads, causal=False, role="draft", **FP8)
    judged = tuple(card.judge(Candidate(name), layer, setup) for name in (AITER_MLA, TRITON_MLA))
    assert ranking.choose(Options("draft", "the card", judged)).backend == backend


@pytest.mark.parametrize(
    ("missing", "built", "windowed", "refused"),
    [
        ("rocm-attn-window", [ROCM], True, True),
        ("rocm-attn-window", [ROCM], False, False),
        ("rocm-attn-window", [TRITON], True, False),
        ("aiter-mla-verify", [AITER_MLA], False, True),
        ("triton-mla-lengths", [AITER_MLA], False, False),  # Its other faults are not our doing.
        ("shared-cache-layout", [TRITON, ROCM], True, True),
        ("shared-cache-layout", [TRITON, ROCM], False, False),
        ("shared-cache-layout", [ROCM, ROCM], True, False),
    ],
)
def test_another_platforms_backend_is_refused_only_for_a_missing_fix(
    missing, built, windowed, refused
):
    changes = {"missing_fixes": frozenset([missing]), "release": Version("0.23.0")}
    setup = made_up.setup(made_up.speculation(tokens=2), **changes)
    layers = [(name, Layer(sliding_window=windowed)) for name in built]
    found = without_their_fixes(layers, Facts(setup, RocmCard(catalog.find("mi355x"))))
    assert [missing in finding.message for finding in found] == [True] * refused


QWEN = made_up.model("Qwen3_5MoeForConditionalGeneration")
SPARSE = made_up.model("DeepseekV32ForCausalLM")
FUSED = Aiter(True, enabled=True, fuses_shared_experts=True)


@pytest.mark.parametrize(
    ("card", "vllm", "target", "aiter", "expected"),
    [
        *[("mi355x", vllm, QWEN, FUSED, ["rocm-fused-shared-experts"]) for vllm in ("0.23", None)],
        *[("mi355x", vllm, QWEN, FUSED, []) for vllm in ("0.20", "0.25")],
        ("mi355x", "0.23", QWEN, replace(FUSED, fuses_shared_experts=False), []),
        ("mi355x", "0.23", SPARSE, FUSED, []),
        ("mi355x", "0.23", SPARSE, Aiter(), ["rocm-sparse-without-aiter"]),
        ("mi355x", "0.35", SPARSE, Aiter(), []),
        ("mi300x", "0.36", SPARSE, Aiter(), ["rocm-sparse-without-aiter"]),
    ],
)
def test_a_switch_that_does_not_suit_the_target(card, vllm, target, aiter, expected):
    setup = replace(made_up.setup(made_up.speculation(target)), release=vllm and Version(vllm))
    limits = list(RocmCard(catalog.find(card), aiter=aiter).limits(setup, Plan()))
    assert [limit.id for limit in limits] == expected
    assert all(limit.severity == "refusal" and not limit.unconfirmed for limit in limits)


engines = st.builds(
    Engine,
    card=st.sampled_from([device.name for device in catalog.DEVICES if device.vendor == "rocm"]),
    vllm=st.sampled_from(["0.18.0", "0.23.0", "0.29.1", "0.35.0", "0.36.0", None]),
    tokens=st.integers(0, 8),
    draft=st.sampled_from([{}, {"heads": 64}]),
)
layers = st.builds(
    Layer,
    cache_dtype=st.sampled_from(["auto", "fp8", "fp8_e5m2"]),
    role=st.sampled_from(["target", "draft"]),
)
verdicts = st.lists(st.booleans(), min_size=len(DENSE), max_size=len(DENSE)).filter(any)


@given(engines, layers, verdicts, st.sampled_from(DENSE))
def test_properties_of_every_choice(engine, layer, verdicts, name):
    valid = [backend for backend, verdict in zip(DENSE, verdicts, strict=True) if verdict]
    faults = {backend: engine.faults(backend, layer) for backend in valid}
    sound = [backend for backend in valid if not faults[backend]]
    right = [backend for backend in valid if not any(fault.fatal for fault in faults[backend])]
    candidates = [Candidate(backend, () if backend in valid else ("no",)) for backend in DENSE]
    chosen = engine.choose(layer, candidates).backend
    assert chosen in (sound or right or [None])
    if not engine.tokens and valid[0] in sound:
        assert chosen == valid[0]
    if engine.tokens and set(sound) - {ROCM}:
        assert chosen != ROCM
    lenient = engine.choose(layer, candidates, name, Binding.LENIENT)
    assert lenient.backend == (name if name in sound else chosen)
    assert engine.choose(layer, candidates, name).backend == (name if name in right else None)
