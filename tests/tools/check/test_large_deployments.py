"""The memory of an MTP head, and of weights whose size nothing states."""

import json

import pytest

from tests.methods.eagle import published, sparse
from tests.support.isolated import isolated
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
