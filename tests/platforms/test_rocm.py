"""Our platform over vLLM's real ROCm platform and selector."""

import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.platforms import recipes
from tests.platforms.recipes import AITER, SHUFFLED, ranks
from tests.simulated import cases
from tests.simulated.cases import Case, run_cases, run_on_stock
from tests.simulated.machine import once
from tests.simulated.rocm import ARCHS, on_rocm
from tests.support.generated import assert_generated, markdown_table
from tests.support.line import LINE
from vllm_accel.platforms.rocm.chips import with_arch
from vllm_accel.releases import pinned_set

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

ROCM, TRITON, TRITON_MLA = "RocmAttentionBackend", "TritonAttentionBackend", "TritonMLABackend"
FA, UNIFIED = "AiterFlashAttentionBackend", "RocmAiterUnifiedAttentionBackend"
AITER_MLA = "AiterMLABackend"
TARGET, DRAFT, OLD = (
    "VLLM_ACCEL_ATTENTION_BACKEND",
    "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND",
    "VLLM_ATTENTION_BACKEND",
)
PINNED_AITER = pinned_set("rocm", LINE).pins["amd-aiter"][0]
SWITCH = "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION"
SINKS = {"has_sink": True, "has_sliding_window": True}
# As Gemma-3 1B has them.
WINDOWS = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_hidden_layers": 26,
    "sliding_window": 512,
}
VARIED = ("use_mla", "has_sink", "has_sliding_window", "use_kv_connector", "use_dcp")
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


def on(**by_line):
    """The value for the installed line, from keywords such as v18, or else from `others`."""
    return by_line.get(f"v{min(LINE, '0.35')[2:]}", by_line.get("others"))


# Without AITER, nothing shows that a draft gains by moving on 0.23.
PLAIN_DRAFT = on(v23=ROCM, others=TRITON)
KINDS = {
    "dense": Case(),
    "dense with sinks": Case(layer=SINKS),
    "MLA, dense draft": Case("mla"),
    "MLA, MLA draft": Case("mla", "mla"),
    "sparse, dense draft": Case("mla", layer={"use_sparse": True}),
}
TABLE = {
    (kind, bool(env)): replace(case, env=env) for kind, case in KINDS.items() for env in ({}, AITER)
}
UNHARMED = {
    **{("plain", *key): replace(case, draft=None) for key, case in TABLE.items()},
    "flag": Case(draft=None, args={"attention_backend": "ROCM_ATTN"}),
    "fp8": Case(draft=None, args={"kv_cache_dtype": "fp8", "block_size": 32}, env=AITER),
    "connector": Case(draft=None, args={"kv_transfer_config": CONNECTOR}),
}
MORE = {
    "gfx942": {
        **UNHARMED,
        **recipes.ON_ROCM["gfx942"],
        "large blocks": Case(args={"block_size": 128}, env=AITER),
        "hybrid blocks": Case(args={"block_size": 1056}),
        "unified off": Case(env=AITER | {SWITCH: "0"}),
        "shuffled": Case(env=SHUFFLED),
        "shuffled, connector": Case(args={"kv_transfer_config": CONNECTOR}, env=SHUFFLED),
        "shuffled, named": Case(env=SHUFFLED | {TARGET: "ROCM_AITER_FA"}),
        "shuffled, head size 64": Case(draft=None, shape={"head_dim": 64}, env=SHUFFLED),
        "shuffled, flag": Case(args={"attention_backend": "ROCM_AITER_FA"}, env=SHUFFLED),
        "shuffled, old": Case(env=SHUFFLED | {OLD: "ROCM_AITER_FA"}),
        "old, the CPU's": Case(env={OLD: "CPU_ATTN"}),
        "faulty, named": Case("mla", env=AITER | {DRAFT: "ROCM_AITER_FA"}),
        "unified off, MLA": Case("mla", env=AITER | {SWITCH: "0"}),
        "windows, flag": Case(shape=WINDOWS, args={"attention_backend": "ROCM_ATTN"}),
        "windows, both named": Case(shape=WINDOWS, env={TARGET: "TRITON_ATTN", DRAFT: "ROCM_ATTN"}),
        "head size 80": Case(shape={"head_dim": 80}, env=AITER),
        "e5m2": Case(args={"kv_cache_dtype": "fp8_e5m2"}),
        "twelve heads": Case(
            "mla", "mla", shape={"num_attention_heads": 96}, args=ranks(8), env=AITER
        ),
        "context parallel": Case(
            "mla", None, args=ranks(8, decode_context_parallel_size=2), env=AITER
        ),
        "block size 1": Case("mla", args={"block_size": 1}, env=AITER),
        "CUDA's flag": Case(args={"attention_backend": "FLASH_ATTN"}),
        "CUDA's draft": Case(env={DRAFT: "FLASH_ATTN"}),
        "misspelt": Case(env={TARGET: "tritn_attn"}),
        "misspelt draft, unused": Case(draft=None, env={DRAFT: "tritn_attn"}),
        "unfit": Case(env={TARGET: "TRITON_MLA"}),
        "flag first": Case(args={"attention_backend": "ROCM_ATTN"}, env={TARGET: "TRITON_ATTN"}),
        "ours second": Case(env={TARGET: " rocm_attn\r", OLD: "ROCM_AITER_FA"}),
        "old third": Case(env={TARGET: "", OLD: "rocm_attn"}),
        "old, misspelt": Case(env={OLD: "tritn_attn"}),
        "draft alone": Case(env={DRAFT: "ROCM_ATTN"}),
        "MLA's flag": Case("mla", args={"attention_backend": "TRITON_MLA"}),
        "MLA draft, named": Case("mla", "mla", env={DRAFT: "TRITON_MLA"}),
        "our kernels": Case("mla", env={TARGET: "accel_mla", DRAFT: "accel_verify"}),
        "report": Case(env={"VLLM_ACCEL_MODE": "report", TARGET: "ROCM_AITER_FA"}),
        "report, misspelt": Case(env={"VLLM_ACCEL_MODE": "report", TARGET: "tritn_attn"}),
    },
    "gfx950": {
        **{f"{k} tokens": Case("mla", "mla", k, ranks(4), env=AITER) for k in (2, 3, 4, 7)},
        **recipes.ON_ROCM["gfx950"],
    },
    "gfx1201": {
        "unified off": Case(draft=None, env=AITER | {SWITCH: "0"}),
        "unified on": Case(draft=None, env=AITER | {SWITCH: "1"}),
    },
}
if LINE != "0.18":
    MORE["gfx942"]["draft's flag"] = Case(
        speculative={"attention_backend": "ROCM_ATTN"}, env={DRAFT: "TRITON_ATTN"}
    )
    MORE["gfx942"]["CUDA's draft flag"] = Case(speculative={"attention_backend": "FLASH_ATTN"})
if LINE >= "0.35":
    M3 = {"architectures": ["MiniMaxM3SparseForCausalLM"]}
    MORE["gfx942"]["layers of its own"] = Case(shape=M3, env=AITER)
    MORE["gfx942"]["our flag"] = Case(args={"attention_backend": "ACCEL_VERIFY"})


def choices_that_upstream_rejects():
    """Random layers under Eagle3, and how many of them got a backend."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.selector import AttentionSelectorConfig

    with tempfile.TemporaryDirectory() as folder:
        config = cases.engine_config(Case(), Path(folder))
    rejected, served = [], []
    shapes = st.builds(
        AttentionSelectorConfig,
        head_size=st.sampled_from([128, 64, 80, 256, 512, 576, 16]),
        dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        kv_cache_dtype=st.sampled_from(["auto", "fp8", "fp8_e5m2"]),
        block_size=st.sampled_from([None, 16, 128, 1056, 1]),
        **{
            name: st.sampled_from([False, False, False, True] if name in VARIED else [default])
            for name, default in AttentionSelectorConfig._field_defaults.items()
        },
    )

    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(shapes, st.sampled_from([{}, AITER, SHUFFLED]), st.sampled_from([None, 8, 12, 32]))
    def try_one(shape, env, heads):
        capability = current_platform.get_device_capability()
        with cases.as_a_new_process(env), set_current_vllm_config(config):
            if not current_platform.get_valid_backends(capability, shape)[0]:
                return
            path = current_platform.get_attn_backend_cls(None, shape, heads)
            served.append(shape)
            validate = resolve_obj_by_qualname(path).validate_configuration
            if reasons := validate(device_capability=capability, **shape._asdict()):
                rejected.append(f"{path} for {shape}: {reasons}")

    try_one()
    return rejected, len(served)


def mla_graph_offers():
    """For each of vLLM's MLA backends: the graphs that it offers, and the queries that it takes."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    names = ("TRITON_MLA", "ROCM_AITER_MLA", "ROCM_AITER_TRITON_MLA")
    builders = {name: AttentionBackendEnum[name].get_class().get_builder_cls() for name in names}
    return {
        name: (builder._cudagraph_support.name, builder.query_len_support.name)
        for name, builder in builders.items()
    }


def examine(arch):
    import sys

    found = run_cases(TABLE)
    from vllm.platforms import current_platform

    found["platform"] = cases.platform_name(), current_platform.is_rocm()
    found["imported"] = [
        name for name in sys.modules if name.startswith("vllm_accel.platforms.attention")
    ]
    found["MLA graphs"] = mla_graph_offers()
    found["property"] = choices_that_upstream_rejects()
    return found | run_cases(MORE.get(arch, {}))


def outcomes(arch="gfx942"):
    return examined_once(arch)


@once
def examined_once(arch):
    return on_rocm(examine, arch, arch=arch, aiter=PINNED_AITER)


@pytest.fixture(scope="module")
def stock():
    return on_rocm(run_on_stock, UNHARMED | {"Eagle3": Case()}, aiter=PINNED_AITER)


@pytest.mark.parametrize("arch", ARCHS)
def test_ours_is_active_and_stays_rocm(arch):
    assert outcomes(arch)["platform"] == ("vllm_accel.platforms.rocm.platform.RocmPlatform", True)
    assert not outcomes(arch)["imported"]


@pytest.mark.parametrize("arch", ARCHS)
def test_no_dense_model_verifies_through_the_prefill_kernel(arch):
    for (kind, _), case in TABLE.items():
        outcome = outcomes(arch)[kind, bool(case.env)]
        assert outcome.error is None
        assert outcome.target != ROCM
        assert outcome.draft != ROCM or LINE == "0.23"


@pytest.mark.parametrize("arch", ARCHS)
def test_it_never_picks_what_upstream_rejects(arch):
    rejected, served = outcomes(arch)["property"]
    assert not rejected
    assert served > 25


def test_no_mla_backend_offers_a_verify_graph_that_its_decode_only_assertion_refuses():
    offers = outcomes()["MLA graphs"]
    assert ("UNIFORM_BATCH", "SINGLE_ONLY") not in offers.values(), offers


@pytest.mark.parametrize("name", UNHARMED, ids=str)
def test_without_speculation_nothing_changes(name, stock):
    ours, theirs = outcomes()[name], stock[name]
    assert ours.error is theirs.error is None
    assert (ours.backends, ours.config) == (theirs.backends, theirs.config)
    assert ours.compile_key == theirs.compile_key
    assert not ours.warnings


@pytest.mark.skipif(LINE == "0.18", reason="its default is TRITON_ATTN")
def test_eagle3_leaves_stocks_slow_default_and_says_why(stock):
    ours, theirs = outcomes()["dense", False], stock["Eagle3"]
    assert (theirs.backends, ours.backends) == ((ROCM, ROCM), (TRITON, PLAIN_DRAFT))
    assert ours.compile_key != theirs.compile_key
    why = "the default, ROCM_ATTN, verifies draft tokens through a prefill kernel"
    assert ours.told["target"] == ("TRITON_ATTN", why)
    assert (ours.told["draft"] == ours.told["target"]) == (LINE >= "0.35")
    assert len(ours.log) == 1  # The layers are as the plan foresaw, and so add nothing to it.


@pytest.mark.parametrize(
    ("arch", "name", "backends"),
    [
        ("gfx942", ("dense", True), on(v18=(FA, FA), others=(FA, UNIFIED))),
        ("gfx942", "large blocks", on(v18=(FA, FA), others=(FA, UNIFIED))),
        ("gfx942", "hybrid blocks", (TRITON, PLAIN_DRAFT)),
        # On 0.23 a Llama gets the second runner, under which AITER's FA cannot draft.
        ("gfx942", "unified off", on(v23=(FA, TRITON), others=(FA, FA))),
        ("gfx942", "shuffled", on(v18=(TRITON, TRITON), others=(UNIFIED, UNIFIED))),
        (
            "gfx942",
            "shuffled, connector",
            on(v18=(TRITON, TRITON), v23=(TRITON, TRITON), v35=(UNIFIED, UNIFIED)),
        ),
        ("gfx942", "shuffled, head size 64", on(v18=(TRITON, None), others=(ROCM, None))),
        ("gfx942", "head size 80", on(v18=(TRITON, TRITON), others=(UNIFIED, UNIFIED))),
        ("gfx942", "e5m2", on(v35=(ROCM, ROCM), others=(TRITON, PLAIN_DRAFT))),
        (
            "gfx942",
            ("MLA, dense draft", True),
            on(v18=(TRITON_MLA, TRITON), others=(AITER_MLA, UNIFIED)),
        ),
        (  # On 0.18 AITER's MLA takes only blocks of one, so the draft must follow the target.
            "gfx942",
            "twelve heads",
            on(v18=(TRITON_MLA,) * 2, v23=(TRITON_MLA, AITER_MLA), v35=(AITER_MLA,) * 2),
        ),
        ("gfx942", "context parallel", on(v35=(AITER_MLA, None), others=(TRITON_MLA, None))),
        ("gfx942", "Kimi recipe", (AITER_MLA, AITER_MLA)),
        ("gfx942", "Qwen3-VL recipe", on(v23=(FA, UNIFIED), others=(FA, FA))),
        ("gfx942", "HunYuan recipe", (TRITON, PLAIN_DRAFT)),
        ("gfx950", "Kimi recipe", (TRITON_MLA, PLAIN_DRAFT)),
        ("gfx950", "Kimi recipe, fp8 draft", (TRITON_MLA, PLAIN_DRAFT)),
        ("gfx950", "MiniMax recipe", on(v18=(TRITON, TRITON), others=(UNIFIED, UNIFIED))),
        ("gfx950", "2 tokens", on(v35=(AITER_MLA,) * 2, others=(TRITON_MLA,) * 2)),
        ("gfx950", "4 tokens", on(v35=(AITER_MLA,) * 2, others=(TRITON_MLA,) * 2)),
        ("gfx950", "3 tokens", (AITER_MLA, AITER_MLA)),
        ("gfx950", "7 tokens", (AITER_MLA, AITER_MLA)),
        ("gfx90a", ("dense with sinks", True), (TRITON, TRITON)),
        ("gfx90a", ("MLA, MLA draft", True), (TRITON_MLA, TRITON_MLA)),
        ("gfx1201", "unified off", on(v23=(ROCM, None), others=(TRITON, None))),
        ("gfx1201", "unified on", on(v23=(ROCM, None), others=(UNIFIED, None))),
        ("gfx942", "unified off, MLA", on(v18=(TRITON_MLA, TRITON), others=(AITER_MLA, TRITON))),
        ("gfx942", "windows, flag", (ROCM, ROCM)),
        ("gfx942", "windows, both named", (TRITON, ROCM)),
        *on(v35=[("gfx942", "layers of its own", (UNIFIED, UNIFIED))], others=[]),
        ("gfx942", "flag first", (ROCM, ROCM)),
        ("gfx942", "ours second", (ROCM, PLAIN_DRAFT)),
        ("gfx942", "old third", (ROCM, ROCM)),
        ("gfx942", "draft alone", (TRITON, ROCM)),
        ("gfx942", "MLA's flag", (TRITON_MLA, PLAIN_DRAFT)),
        ("gfx942", "MLA draft, named", (TRITON_MLA, TRITON_MLA)),
        ("gfx942", "our kernels", ("AccelMLABackend", "AccelVerifyBackend")),
        *on(v18=[], others=[("gfx942", "draft's flag", (TRITON, ROCM))]),
        *on(v35=[("gfx942", "our flag", ("AccelVerifyBackend",) * 2)], others=[]),
    ],
    ids=str,
)
def test_choice(arch, name, backends):
    outcome = outcomes(arch)[name]
    assert (outcome.error, outcome.backends) == (None, backends)
    # That recipe asks for a draft on one rank, which no runner of vLLM's gives it.
    expected = ["draft_tensor_parallel_size is 1"] if name == "MiniMax recipe" else []
    warnings = [each for each in outcome.warnings if "shares its KV cache" not in each]
    assert [each.split(": ")[1].split(",")[0] for each in warnings] == expected


@pytest.mark.parametrize(
    ("name", "stage", "words"),
    [
        ("misspelt", "config", [TARGET, "Did you mean TRITON_ATTN?", "would work:"]),
        ("misspelt draft, unused", "config", [DRAFT, "Did you mean TRITON_ATTN?"]),
        ("unfit", "config", ["cannot serve the target", "non-MLA not supported", "TRITON_ATTN"]),
        ("CUDA's draft", "config", ["CUDA's FlashAttention", "would work:", "TRITON_ATTN"]),
        ("CUDA's flag", "target", ["--attention-backend", "CUDA's FlashAttention"]),
        ("shuffled, named", "config", [TARGET, "cannot verify draft tokens", "would work:"]),
        ("shuffled, flag", "target", ["--attention-backend", "cannot verify draft tokens"]),
        ("block size 1", "config", ["serve the draft", "Replace --block-size 1"]),
        *on(v18=[], others=[("CUDA's draft flag", "config", ["CUDA's Flash", "would work:"])]),
    ],
)
def test_refused_before_weights_load(name, stage, words):
    outcome = outcomes()[name]
    assert outcome.failed_in == stage
    assert all(word in outcome.error for word in words), outcome.error


def test_a_fault_that_is_not_certain_only_warns_against_an_explicit_choice():
    outcome = outcomes()["faulty, named"]
    assert outcome.draft == FA
    (warning,) = outcome.warnings
    assert "KV heads or head size are not the target's" in warning


@pytest.mark.parametrize(
    ("name", "cause"), [("shuffled, old", "cannot verify"), ("old, the CPU's", "CPU's")]
)
def test_a_leftover_variable_gives_way(name, cause):
    outcome = outcomes()[name]
    assert set(outcome.backends) <= {TRITON, UNIFIED, PLAIN_DRAFT}
    (warning,) = outcome.warnings
    assert cause in warning


def test_the_old_variable_draws_the_same_message_as_a_warning():
    outcome = outcomes()["old, misspelt"]
    assert outcome.backends == (TRITON, PLAIN_DRAFT)
    (warning,) = outcome.warnings
    message = warning.removeprefix(f"WARNING: {OLD}").removesuffix(" It is ignored.")
    assert TARGET + message in outcomes()["misspelt"].error


def test_report_mode_changes_nothing(stock):
    reported, misspelt = outcomes()["report"], outcomes()["report, misspelt"]
    assert reported.backends == misspelt.backends == stock["Eagle3"].backends
    assert reported.log[0].startswith(
        "INFO: Would follow this plan, but VLLM_ACCEL_MODE is report:"
    )
    assert reported.told["target"] == ("ROCM_AITER_FA", f"{TARGET} names it")
    assert misspelt.warnings[0].startswith("WARNING: Would refuse to start:")


@pytest.mark.skipif(LINE != "0.18", reason="later releases look for it themselves")
def test_aiter_switched_on_but_not_installed():
    outcome = on_rocm(run_cases, {"case": Case(env=AITER)})["case"]
    assert outcome.backends == (TRITON, TRITON)


@pytest.mark.skipif(LINE < "0.35", reason="the rule is the same on every line")
def test_an_unknown_card_gets_upstreams_choice_and_one_line():
    outcome = on_rocm(run_cases, {"case": Case(draft=None)}, arch="gfx1030")["case"]
    assert outcome.target == ROCM
    (line,) = outcome.log
    assert "no rules for AMD gfx1030" in line


def test_generated_table():
    def cell(outcome):
        names = [name for name, _ in outcome.told.values()]
        return " / ".join(dict.fromkeys(names)) + ("†" if outcome.warnings else "")

    rows = [
        [
            with_arch(arch).name,
            kind,
            *(cell(outcomes(arch)[kind, on]) for on in (False, True)),
        ]
        for arch in ARCHS
        for kind in KINDS
    ]
    table = markdown_table(["Card", "Model", "AITER off", "AITER on"], rows)
    assert_generated(f"tests/platforms/choices/rocm-{LINE}.md", table)
