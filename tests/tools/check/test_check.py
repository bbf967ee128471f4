"""The command, on a machine without a card."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.methods.eagle import published, sparse
from tests.methods.eagle.published import IDS
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny
from tests.tools.check.models import KIMI_K2, LARGE, LLAMA_8B, MINIMAX_M2, MLA_DRAFT, draft_for
from tests.tools.check.running import check

slow = pytest.mark.slow
every_line = pytest.mark.every_line
MI300X = ("--device", "MI300X")


def everyday_cases(root):
    target = sparse.target(root / "8b", LLAMA_8B)
    draft = sparse.draft(
        root / "it's a draft", draft_for(LLAMA_8B, eagle_config={IDS: [1, 15, 28]})
    )
    wrong = published.plain(root / "wrong", {IDS: [2, 30, 58]}, {"d2t": None})
    published.speculators(small := root / "speculators")
    users = ("--served-model-name", "$(a) b", "--speculative_config.num_speculative_tokens", "5")
    aiter = {"VLLM_ROCM_USE_AITER": "1", "VLLM_API_KEY": "secret"}
    return {
        "here": check(tiny("llama").path, small, "--max-model-len", "128"),
        "mi300x": check(target, draft, *MI300X, *users, env=aiter),
        "as text": check(target, draft, *MI300X, text=True),
        "all wrong": check(
            target,
            wrong,
            "--device",
            "310p",
            "--speculative-config",
            '{"num_speculative_tokens": 16}',
        ),
        "bad flag": check(target, draft, "--no-such-flag"),
        "bad device": check(target, draft, "--device", "mi300y"),
    }


@pytest.fixture(scope="module")
def everyday(tmp_path_factory):
    return isolated(everyday_cases, tmp_path_factory.mktemp("everyday"))


@slow
@every_line
def test_a_pair_that_serves_here(everyday):
    found = everyday["here"]
    assert (found.status, found.problems, found.dialect) == (0, [], "speculators")
    assert (found.aux_layers["ids"], found.memory["fits"]) == ([1, 3, 6, 8], True)
    assert [each["name"] for each in found.backends.values()] == ["HOST_ATTN"] * 2
    assert "aux-capture" in found.patches
    assert ("llama-draft-eagle31" in found.patches) == (LINE == "0.18")


@slow
@every_line
def test_a_card_that_is_absent(everyday):
    found = everyday["mi300x"]
    assert (found.status, found.problems, found.aux_layers["ids"]) == (0, [], [2, 16, 29])
    assert found.backends["target"]["name"] == "ROCM_AITER_FA"
    if LINE != "0.18":
        assert "prefill kernel" in found.backends["target"]["passed_over"]["ROCM_ATTN"]
    # Llama 3 8B has 8.03e9 parameters, and this draft 4.25e8. A token takes 4 KiB in each layer.
    assert found.memory["weights_gib"] == pytest.approx(8.455e9 * 2 / 2**30, abs=0.15)
    assert found.memory["kv_cache_gib"] == pytest.approx(33 * 4096 * 8192 / 2**30, abs=0.1)


@slow
@every_line
def test_sampled_drafts_are_suggested_where_vllm_has_them(everyday):
    notes = [note for note in everyday["mi300x"].notes if "draft_sample_method" in note]
    assert len(notes) == (LINE >= "0.35")
    assert not any("draft_sample_method" in note for note in everyday["here"].notes)
    # 1,024 requests, 5 tokens, 128,256 logits and 2 bytes.
    assert all('"block" in the' in note and "1,252 MiB" in note for note in notes)


@slow
@every_line
def test_the_command_keeps_flags_and_variables_through_a_shell(everyday, tmp_path):
    command = everyday["mi300x"].command
    stand_in = tmp_path / "vllm"
    stand_in.write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_ROCM_USE_AITER" "$@"\n')
    stand_in.chmod(0o755)
    output = subprocess.check_output(["/bin/sh", "-c", command], env={"PATH": tmp_path}, text=True)
    aiter, verb, _, *flags, speculative = output.splitlines()
    assert (aiter, verb) == ("1", "serve")
    assert flags == ["--served-model-name", "$(a) b", "--speculative-config"]
    assert json.loads(speculative)["num_speculative_tokens"] == 5
    assert json.loads(speculative)["model"].endswith("it's a draft")
    assert "secret" not in command


@slow
@every_line
def test_the_text_ends_with_the_command(everyday):
    *report, command = everyday["as text"].out.splitlines()
    assert "serve" in shlex.split(command)
    assert report[2].startswith("Aux layers:  2, 16, 29 (from the draft's eagle_config")
    assert any("an estimate" in line for line in report)
    assert [line for line in report if line.split()[:1] == ["not"]] == []


@slow
@every_line
def test_every_problem_is_reported_at_once(everyday):
    found = everyday["all wrong"]
    causes = ("hidden size 64", "no d2t", "has 32 layers", "at most 15", "bfloat16")
    assert found.status == 1
    assert [cause for cause in causes if not any(cause in each for each in found.problems)] == []
    assert found.memory["fits"] is None


@slow
@every_line
def test_wrong_usage_is_one_line(everyday):
    for case, cause in {"bad flag": "--no-such-flag", "bad device": "Did you mean mi300"}.items():
        assert (everyday[case].status, everyday[case].out) == (2, "")
        assert cause in everyday[case].err.splitlines()[-1]


def described(folder, config, kind=None):
    """As ModelScope leaves an Ascend checkpoint of which only the JSON files were fetched."""
    snapshot = folder / "snapshots" / "0"
    published.write(snapshot, config)
    if kind:
        kinds = json.dumps({"a": kind, "b": "FLOAT"})
        (snapshot / "quant_model_description.json").write_text(kinds)
    return snapshot


def larger_cases(root):
    def pair(name, config, dtype="BF16"):
        draft = sparse.draft(root / f"{name}-draft", draft_for(config))
        return sparse.target(root / name, config, dtype), draft

    def edited(name, edit):
        target, draft = pair(name, LLAMA_8B)
        edit(Path(target))
        return check(target, draft, *MI300X)

    def with_bom(folder):
        (folder / "config.json").write_text(json.dumps(LLAMA_8B), "utf-8-sig")

    large, eight = pair("large", LARGE), pair("8b", LLAMA_8B)
    too_long = check(*large, *MI300X)
    remedy = shlex.split(too_long.command)[-4:-2]
    fp8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    ascend = (
        "--device",
        "910b",
        "--quantization",
        "ascend",
        "-tp",
        "8",
        "--enable-expert-parallel",
    )
    kimi = (
        described(root / "kimi", KIMI_K2, "W4A8_DYNAMIC"),
        sparse.draft(root / "kimi-draft", draft_for(KIMI_K2)),
        *(*ascend, "--max-model-len", "51200"),
    )
    second_node = ("--data-parallel-size-local", "1", "--data-parallel-start-rank", "1")
    at_the_head = ("--headless", "--data-parallel-address", "127.0.0.1")
    windows = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 16}
    return {
        "too long": too_long,
        "too long, as text": check(*large, *MI300X, text=True),
        "shortened": check(*large, *MI300X, *remedy),
        "longer": check(*large, *MI300X, remedy[0], str(int(remedy[1]) + 1024)),
        "two cards": check(*large, *MI300X, "-tp", "2"),
        "too heavy": check(*large, "--device", "mi210"),
        "saved in fp8": check(*pair("fp8", LARGE | fp8, "F8_E4M3"), *MI300X),
        "made fp8": check(*large, *MI300X, "--quantization", "fp8", "--kv-cache-dtype", "fp8"),
        "dummy": check(*large, *MI300X, "--load-format", "dummy"),
        "minimax": check(
            described(root / "minimax", MINIMAX_M2, "W8A8_DYNAMIC"),
            sparse.draft(root / "minimax-draft", draft_for(MINIMAX_M2)),
            *ascend,
        ),
        "kimi, one node": check(*kimi),
        "kimi, two nodes": check(*kimi, "--data-parallel-size", "2", *second_node, *at_the_head),
        "kimi on mi300x": check(
            described(root / "kimi-fp8", KIMI_K2 | fp8),
            described(root / "mla-draft", draft_for(KIMI_K2, **MLA_DRAFT), "FLOAT"),
            *(*MI300X, "-tp", "8", "--block-size=1"),
            env={"VLLM_ROCM_USE_AITER": "1"},
        ),
        "odd head": check(
            sparse.target(root / "windows", LLAMA_8B | windows),
            sparse.draft(
                root / "80", draft_for(LLAMA_8B, head_dim=80, max_position_embeddings=2048)
            ),
            *MI300X,
            env={"VLLM_ACCEL_DRAFT_ATTENTION_BACKEND": "ROCM_AITER_FA"},
        ),
        "three cards": check(*eight, *MI300X, "-tp", "3"),
        "no draft": check(eight[0], root / "nothing", *MI300X),
        "no target": check(root / "nothing", eight[1], *MI300X),
        "cut short": edited("cut", lambda folder: os.truncate(folder / "b.safetensors", 1 << 20)),
        "wrong type": edited("type", lambda f: published.write(f, LLAMA_8B | {"hidden_size": []})),
        "bom": edited("bom", with_bom),
    }


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return isolated(larger_cases, tmp_path_factory.mktemp("larger"))


@slow
def test_a_context_that_does_not_fit_gets_the_longest_that_does(larger):
    found = larger["too long"]
    [problem] = found.problems
    assert found.memory["weights_gib"] == pytest.approx(169 + 1.8, abs=0.5)
    assert "262,144 tokens" in problem
    assert "--max-model-len" in problem
    assert "--tensor-parallel-size 2" in problem
    statuses = [larger[case].status for case in ("too long", "shortened", "longer", "two cards")]
    assert statuses == [1, 0, 1, 0]
    *_, verdict, command = larger["too long, as text"].out.splitlines()
    assert verdict == f"With {' '.join(shlex.split(command)[-4:-2])} it fits. To serve:"


@slow
def test_weights_that_do_not_fit_get_a_parallel_size(larger):
    [problem] = larger["too heavy"].problems
    assert problem.endswith("Use --tensor-parallel-size 8.")
    assert "--tensor-parallel-size 8" in larger["too heavy"].command


@slow
def test_quantised_weights_count_as_such(larger):
    whole, saved, made = (larger[c].memory for c in ("too long", "saved in fp8", "made fp8"))
    assert saved["weights_gib"] == made["weights_gib"] < 0.53 * whole["weights_gib"]
    assert made["kv_cache_gib"] == pytest.approx(whole["kv_cache_gib"] / 2, abs=0.1)


@slow
def test_the_estimate_from_a_config_is_that_from_the_headers(larger):
    from_config, from_headers = larger["dummy"].memory, larger["too long"].memory
    assert (from_config["basis"], from_headers["basis"]) == ("config", "tensor headers")
    assert from_config["weights_gib"] == pytest.approx(from_headers["weights_gib"], rel=0.02)


@slow
def test_published_ascend_recipes_fit_with_experts_over_all_cards(larger):
    assert larger["minimax"].problems == larger["kimi, two nodes"].problems == []
    assert [b["name"] for b in larger["kimi, two nodes"].backends.values()] == [
        "ASCEND_MLA",
        "ASCEND",
    ]
    assert larger["minimax"].memory["weights_gib"] == pytest.approx(229e9 / 8 / 2**30, rel=0.03)
    assert larger["kimi, one node"].memory["fits"] is False


@slow
def test_the_published_kimi_recipe_keeps_aiter_mla_at_block_size_one(larger):
    found = larger["kimi on mi300x"]
    assert found.problems == []
    assert [each["name"] for each in found.backends.values()] == ["ROCM_AITER_MLA"] * 2


@slow
def test_the_drafts_own_shape_is_judged(larger):
    found = larger["odd head"]
    [problem] = found.problems
    assert "cannot serve the draft: head_size not supported" in problem
    assert any("Neither divides the other" in note for note in found.notes)
    assert any("made for 2,048 tokens" in note for note in found.notes)


@slow
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("three cards", "divisible"),
        ("no draft", "There is no folder"),
        ("no target", "There is no folder"),
        ("cut short", "b.safetensors is cut short"),
        ("wrong type", "hidden_size"),
        ("bom", "without a BOM"),
    ],
)
def test_bad_input_gets_one_line(larger, case, cause):
    [problem] = larger[case].problems
    assert cause in problem
    assert "\n" not in problem
    assert (larger[case].status, "Traceback" in larger[case].err) == (1, False)


def test_help_imports_no_torch():
    program = (
        "import sys\nfrom vllm_accel.cli.main import main\n"
        "try: main(['check', '--help'])\nfinally: print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "--draft" in output
    assert output.endswith("False\n")
