"""Our platform beside the real vllm-ascend and torch_npu."""

import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.ascend import CHIPS, on_ascend
from tests.rigs.cases import LINE, Case, platform_name, run_cases, run_on_stock
from tests.support.generated import assert_generated_section, markdown_table
from tests.support.targets import tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

OURS = "vllm_accel.platforms.ascend.AscendPlatform"
DENSE, MLA, SPARSE = "AscendAttentionBackend", "AscendMLABackend", "AscendSFABackend"
TARGET, DRAFT, OLD = (
    "VLLM_ACCEL_ATTENTION_BACKEND",
    "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND",
    "VLLM_ATTENTION_BACKEND",
)
HALF = {"dtype": "float16"}
GRAPHS = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
BOUND = {"additional_config": {"enable_cpu_binding": True}}
EXPERTS = {"enable_expert_parallel": True}

KINDS = {
    "dense": Case(args=HALF),
    "MLA": Case("mla", args=HALF),
    "sparse": Case("mla", args=HALF, layer={"use_sparse": True}),
}
# The vendor's published commands, on checkpoints that are not quantised.
UNHARMED = {
    "plain": Case(draft=None),
    "plain MLA": Case("mla", None),
    "a block size that the vendor corrects": Case(args={"block_size": 16}),
    "a flag that the vendor ignores": Case(draft=None, args={"attention_backend": "TRITON_ATTN"}),
    "fifteen tokens": Case(tokens=15),
    "MiniMax with data parallelism": Case(
        "minimax",
        speculative={"enforce_eager": True},
        args={"tensor_parallel_size": 4, "data_parallel_size": 4, **EXPERTS, **GRAPHS, **BOUND},
    ),
    "MiniMax on eight cards": Case(
        "minimax", args={"tensor_parallel_size": 8, **EXPERTS, **GRAPHS, **BOUND}
    ),
    "Kimi with a dense draft": Case(
        "mla",
        args={"tensor_parallel_size": 8, "enable_prefix_caching": False, **EXPERTS, **GRAPHS},
    ),
    "Qwen3, eager": Case(args={"tensor_parallel_size": 2, "enforce_eager": True}),
    "FLASH_ATTN by flag": Case(draft=None, args={"attention_backend": "FLASH_ATTN"}),
}
CASES = {
    **UNHARMED,
    "sixteen tokens": Case(tokens=16),
    "sixteen n-grams": Case(
        draft=None, tokens=16, speculative={"method": "ngram", "prompt_lookup_max": 3}
    ),
    "sixteen, reported": Case(tokens=16, env={"VLLM_ACCEL_MODE": "report"}),
    "named": Case("mla", env={TARGET: " ascend_mla ", DRAFT: "Ascend"}),
    "misspelt": Case(env={TARGET: "ASCNED"}),
    "unfit": Case(env={TARGET: "ASCEND_MLA"}),
    "unfit draft": Case(env={DRAFT: "ASCEND_SFA"}),
    "ours": Case(env={TARGET: "ACCEL_VERIFY"}),
    "old": Case(env={OLD: "TRITON_ATTN"}),
}
if LINE == "0.35":
    CASES |= {
        "flag": Case(args={"attention_backend": "ASCEND"}, env={TARGET: "ASCEND_MLA"}),
        "schedule": Case(
            speculative={"num_speculative_tokens_per_batch_size": [[1, 8, 3], [9, 32, 0]]},
            args=GRAPHS,
        ),
    }
MORE = {
    "A2": CASES,
    "310P": {"bfloat16": Case(), "MLA draft": Case(draft="mla", args=HALF)},
    "A5": {
        "Qwen3": (
            qwen := Case(shape={"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]})
        ),
        "Qwen3, named": Case(shape=qwen.shape, env={TARGET: "ASCEND"}),
    },
}
STEPS = [("PrefillNoCache", [126, 40]), ("DecodeOnly", [1, 1]), ("SpecDecoding", [4, 4])]
IDS = (5, 0, 2, 2, 8)  # unsorted and repeated, with the first and the last boundary


@cache
def outcomes(chip="A2"):
    return on_ascend(run_cases, KINDS | MORE.get(chip, {}), chip=chip)


@pytest.fixture(scope="module")
def stock():
    return on_ascend(run_on_stock, UNHARMED)


def work(targets):
    from tests.patches.configs import eagle3, engine_config
    from tests.rigs import ascend_worker, cases

    with tempfile.TemporaryDirectory() as folder:
        draft = eagle3(Path(folder, "draft"), list(IDS))
        configs = {each.name: engine_config(each, draft, enforce_eager=True) for each in targets}
        dense = cases.engine_config(Case(args=HALF | {"enforce_eager": True}), Path(folder))
        ascend_worker.start_worker(dense)
        backend = cases.backend_of(dense, "target")
        states = {
            name: ascend_worker.captured_and_expected(config, IDS)
            for name, config in configs.items()
        }
        return states, ascend_worker.attention_errors(dense, backend, STEPS)


@pytest.fixture(scope="module")
def worker():
    return on_ascend(work, [tiny("minimax-m2"), tiny("deepseek-v3")])


def platform_after_discovery(ours_first):
    from importlib import metadata

    discover = metadata.entry_points
    metadata.entry_points = lambda **query: sorted(
        discover(**query), key=lambda entry: (entry.name == "accel") != ours_first
    )
    name = platform_name()
    from vllm.platforms import current_platform

    return name, current_platform.device_type


@pytest.mark.parametrize("allowed", [None, "ascend,accel", "accel"])
@pytest.mark.parametrize("ours_first", [True, False])
def test_ours_is_the_active_platform(allowed, ours_first):
    env = {"VLLM_PLUGINS": allowed} if allowed else {}
    assert on_ascend(platform_after_discovery, ours_first, env=env) == (OURS, "npu")


@pytest.mark.parametrize("variable", ["VLLM_ACCEL_MODE", "VLLM_ACCEL_PLATFORM"])
def test_off_leaves_the_vendors_platform(variable):
    assert on_ascend(platform_name, env={variable: "off"}) == "vllm_ascend.platform.NPUPlatform"


@pytest.mark.parametrize("name", UNHARMED)
def test_what_works_on_stock_is_unchanged(name, stock):
    ours, theirs = outcomes()[name], stock[name]
    assert ours.error is theirs.error is None
    assert (ours.backends, ours.config) == (theirs.backends, theirs.config)
    assert ours.compile_key == theirs.compile_key
    assert not ours.warnings


def test_the_default_is_the_vendors_and_is_logged():
    found = {kind: outcomes()[kind].backends for kind in KINDS}
    assert found == {"dense": (DENSE, DENSE), "MLA": (MLA, DENSE), "sparse": (SPARSE, DENSE)}
    assert outcomes()["plain"].log == [
        "INFO: Using ASCEND for the target's dense attention: "
        "it is the default on Ascend A2 (910B)."
    ]


@pytest.mark.parametrize(
    ("chip", "name", "words"),
    [
        ("A2", "sixteen tokens", ["is 16", "15 or fewer"]),
        ("A2", "sixteen n-grams", ["is 16"]),
        ("310P", "bfloat16", ["target and the draft", "--dtype float16"]),
        ("310P", "MLA", ["The target uses MLA"]),
        ("310P", "MLA draft", ["The draft uses MLA"]),
        ("A2", "misspelt", [TARGET, "Did you mean ASCEND?", "would work: ASCEND."]),
        ("A2", "unfit", ["cannot serve the target", "would work: ASCEND."]),
        ("A2", "unfit draft", [DRAFT, "cannot serve the draft"]),
        ("A2", "ours", ["no attention backend for Ascend A2"]),
    ],
)
def test_refused_at_configuration_time(chip, name, words):
    outcome = outcomes(chip)[name]
    assert outcome.failed_in == "config"
    assert all(word in outcome.error for word in words), outcome.error


def test_report_mode_only_says_that_it_would_refuse():
    outcome = outcomes()["sixteen, reported"]
    assert outcome.backends == (DENSE, DENSE)
    assert "Would refuse to start: num_speculative_tokens is 16" in outcome.warnings[0]


def test_the_variables_are_honoured():
    named, old = outcomes()["named"], outcomes()["old"]
    assert named.backends == (MLA, DENSE)
    assert [line.rpartition(": ")[2] for line in named.log] == [
        f"{TARGET} names it.",
        f"{DRAFT} names it.",
    ]
    assert old.backends == (DENSE, DENSE)
    (warning,) = old.warnings
    assert f"{OLD} names 'TRITON_ATTN'" in warning


@pytest.mark.skipif(LINE != "0.35", reason="earlier releases have one dense backend, and no names")
def test_the_user_can_choose_among_the_vendors_backends():
    assert outcomes("A5")["Qwen3"].target == "AscendFlashAttentionBackend"
    assert outcomes("A5")["Qwen3, named"].target == DENSE
    assert "--attention-backend names it" in outcomes()["flag"].log[0]


@pytest.mark.skipif(LINE != "0.35", reason="earlier releases have no such table")
def test_a_varying_draft_length_under_full_graphs_draws_a_warning():
    assert "can miss their captured graphs" in outcomes()["schedule"].warnings[0]


@pytest.mark.parametrize("name", ["minimax-m2", "deepseek-v3"])
def test_capture_is_right_after_the_workers_patches(name, worker):
    import torch

    captured, expected = map(torch.tensor, worker[0][name])
    torch.testing.assert_close(captured, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("step", [kind for kind, _ in STEPS])
def test_the_dense_backend_equals_plain_attention(step, worker):
    assert worker[1][step] < 4e-3


def test_generated_table():
    def cell(outcome):
        return "refused" if outcome.error else outcome.log[0].split()[2]

    rows = [[chip, *(cell(outcomes(chip)[kind]) for kind in KINDS)] for chip in CHIPS]
    table = markdown_table(["Chip", *(f"{kind} target" for kind in KINDS)], rows)
    assert_generated_section("docs/backends.md", f"ascend-{LINE}", table)
