"""The memory of an MTP head and of weights whose size nothing states, and DeepSeek-V4."""

import json

import pytest

from tests.methods.eagle import published, sparse
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.tools.check import families
from tests.tools.check.models import KIMI_K2, LLAMA_8B
from tests.tools.check.running import check

pytestmark = pytest.mark.slow
MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}')
MIMO = LLAMA_8B | {
    "architectures": ["MiMoForCausalLM"],
    "model_type": "qwen2",
    "num_hidden_layers": 4,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK = KIMI_K2 | {
    "model_type": "deepseek_v3",
    "n_routed_experts": 256,
    "num_nextn_predict_layers": 1,
}
SHORT = ("--max-model-len", "4096")
GIB = 1 << 30


def mimo(folder, with_weights):
    """Four layers and a head of 1 GiB each."""
    names = [*(f"model.layers.{n}" for n in range(4)), "model.mtp_layers.0"]
    tensors = {f"{name}.mlp.up_proj.weight": ("BF16", [1 << 15, 1 << 14]) for name in names}
    published.write(folder, MIMO)
    if with_weights:
        sparse.save(folder / "model.safetensors", tensors)
    else:
        index = {"metadata": {"total_size": 5 * GIB}, "weight_map": dict.fromkeys(tensors, "a")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def cases(root):
    card = ("--device", "mi300x", "--max-model-len", "4096")
    published.write(root / "deepseek", DEEPSEEK)
    wide = ("-dp", "32", "--data-parallel-size-local", "8", "--enable-expert-parallel")
    wide += ("--data-parallel-address", "127.0.0.1")
    reports = {
        "wide": check(root / "deepseek", None, *card, *wide, *MTP),
        "wide, as text": check(root / "deepseek", None, *card, *wide, *MTP, text=True),
        "too large": check(root / "deepseek", None, *card, "-tp", "4", text=True),
        "by architecture": check(root / "deepseek", None, "--device=gfx942"),
    }
    for with_weights in (True, False):
        folder = mimo(root / str(with_weights), with_weights)
        reports[with_weights] = check(folder, None, *card), check(folder, None, *card, *MTP)
    return reports


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return isolated(cases, tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("with_weights", [True, False])
def test_mimos_head_is_counted_once_and_only_with_mtp(reports, with_weights):
    sizes = [report.memory["weights_gib"] for report in reports[with_weights]]
    assert sizes == pytest.approx([4, 5], abs=0.11)


def test_the_experts_of_a_head_are_split_like_the_targets(reports):
    """The head has 8 of its 256 experts on a device, and about 0.6 GiB of dense weights."""
    experts_gib = 8 * 3 * 7168 * 2048 * 2 / GIB
    assert experts_gib < reports["wide"].capacity["draft_weights_gib"] < experts_gib + 0.7
    assert "of KV cache on each of 32 data-parallel ranks" in reports["wide, as text"].out


def test_a_command_that_would_still_fail_is_not_printed(reports):
    assert reports["too large"].out.splitlines()[-1].startswith("Problem: By estimate")


def test_the_device_keeps_the_name_that_was_given(reports):
    assert reports["by architecture"].device == "gfx942"


def test_ascend_weights_of_unknown_width_are_not_refused(tmp_path):
    published.write(tmp_path, DEEPSEEK)
    flags = "--device", "a3", "--quantization", "ascend", "-tp", "16", "--max-model-len", "4096"
    report = isolated(check, tmp_path, None, *flags)
    assert (report.problems, report.memory["fits"], report.device) == ([], None, "A3")
    assert "the size of the quantised weights" in report.unchecked


def deepseek_v4(root):
    folder = families.target(root, "DeepSeek-V4", 8)
    found = {
        card: check(folder, None, f"--device={card}", *SHORT, *MTP) for card in ("a3", "mi355x")
    }
    names = "layers.0.norm.weight", "mtp.0.markov_head.markov_w1.weight"
    sparse.save(folder / "model.safetensors", dict.fromkeys(names, ("BF16", [8])))
    return found | {"dspark": check(folder, None, "--device=a3", *SHORT, *MTP)}


@pytest.mark.every_line
@pytest.mark.skipif(LINE == "0.18", reason="it has no DeepSeek-V4")
def test_deepseek_v4_has_the_backend_that_its_class_has_built_in(tmp_path):
    reports = isolated(deepseek_v4, tmp_path)
    for card, backend in (("a3", "ASCEND_DSA"), ("mi355x", "ROCM_FLASHMLA_SPARSE_DSV4")):
        named = {role: choice["name"] for role, choice in reports[card].backends.items()}
        assert named == {"target": backend, "draft": backend}
    (problem,) = reports["dspark"].problems
    assert "is a DSpark draft" in problem
    assert "vLLM 0.23 and earlier lack that method" in problem


@pytest.mark.survey
@pytest.mark.every_line
def test_a_script_for_modelscope_is_checked_without_that_package(tmp_path):
    """In a new process, since vLLM imports the package as it loads."""
    script = (
        f"export VLLM_USE_MODELSCOPE=True\nvllm serve {mimo(tmp_path, True)} --max-model-len 64"
    )
    report = isolated(check, script, None, "--device=mi300x", *MTP, fresh=True)
    assert (report.problems, report.memory["fits"]) == ([], True)
    assert "VLLM_USE_MODELSCOPE=True" in report.command
    assert any("modelscope" in note for note in report.notes)
