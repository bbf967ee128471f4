"""The reader where vLLM builds its config, before any worker starts."""

import json
import logging
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.methods.eagle.published import APPLE_DOUBLE, IDS, eagle_1, plain
from tests.patches.configs import engine_config, refusal
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import VOCABULARY, WIDTH, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
NO_FC = {"fc.weight": None}
# The files of a folder, and those that its index lists.
FOLDERS = [
    (["a.safetensors"], []),
    (["a.bin"], []),
    (["a.safetensors", "b.safetensors"], ["a.safetensors"]),
    (["a.safetensors"], ["a.safetensors", "gone.safetensors"]),
    (["a.safetensors"], ["gone.safetensors"]),
    (["a.bin"], ["gone.safetensors"]),
]


def outcomes(root):
    from vllm import ModelRegistry

    from vllm_accel.plan.apply import plan_of

    folders = (root / str(number) for number in range(100))

    def outcome(config=None, tensors=None, env=None, method="eagle3", write=None, **engine_args):
        folder, log = next(folders), []
        name = write(folder) if write else plain(folder, config, tensors)
        speculative = {"method": method, "model": name} if method else {"model": name}
        before = {file: file.read_bytes() for file in folder.iterdir()}

        def record(logger, record):
            if logger.name.endswith("plan.policy"):
                log.extend(line.strip() for line in record.getMessage().splitlines())

        with (
            mock.patch.object(logging.Logger, "handle", record),
            mock.patch.dict(os.environ, env or {}),
        ):
            try:
                speculative["num_speculative_tokens"] = 2
                built = engine_config(tiny("llama"), speculative, **engine_args)
            except ValueError as error:
                return {"error": str(error)}
        assert before == {file: file.read_bytes() for file in folder.iterdir()}
        built = pickle.loads(pickle.dumps(built))
        draft = vars(built.speculative_config.draft_model_config.hf_config)
        return {
            "log": log,
            "layers": plan_of(built).aux_layers,
            "ids": draft.get(IDS),
            "head": draft["head_dim"],
            "method": built.speculative_config.method,
            "lengths": (
                built.model_config.max_model_len,
                built.speculative_config.draft_model_config.max_model_len,
                draft["max_position_embeddings"],
            ),
        }

    def in_subfolder(name, **speculative):
        target = replace(tiny("llama"), path=shutil.copytree(tiny("llama").path, next(folders)))
        plain(target.path / name, tensors={"d2t": None})
        return refusal(engine_config, target, speculative | {"num_speculative_tokens": 2})

    short = {"max_position_embeddings": 32}
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    vendors = "LlamaForCausalLMVwnEagle3"
    ModelRegistry.models[vendors] = ModelRegistry.models["LlamaForCausalLMEagle3"]
    nested = {"eagle_config": {IDS: [1, 2, 6]}}
    return {
        "nested": outcome(nested),
        "two faults": outcome({IDS: [2, 4]}, {"d2t": None}),
        "report": outcome({"head_dim": 16} | nested, NO_FC, {"VLLM_ACCEL_MODE": "report"}),
        "dummy": outcome({IDS: [2, 4, 5]}, NO_FC, load_format="dummy"),
        "quantised": outcome({IDS: [2, 4, 5]}, NO_FC | {"fc.weight_scale": torch.ones(1)}),
        "vendor's class": outcome({"architectures": [vendors], IDS: [2, 4, 5]}, NO_FC),
        "vendor's nested ids": outcome({"architectures": [vendors]} | nested),
        "short": outcome(short),
        "short, dynamic": outcome(short | dynamic | {"seq_length": 16}),
        "short, vendor's": outcome(short | {"architectures": [vendors]}),
        "as eagle": outcome(method="eagle"),
        "eagle-1 as eagle3": outcome(write=eagle_1),
        "eagle-1": outcome(write=eagle_1, method="eagle"),
        "unnamed": outcome(nested, method=None),
        "embeddings": outcome(tensors={"embed_tokens.weight": torch.ones(VOCABULARY, WIDTH)}),
        "subfolders": [in_subfolder("eagle3", method="eagle3"), in_subfolder("x", subfolder="x")],
        "files": [files_chosen(next(folders), *each) for each in FOLDERS],
    }


def files_chosen(folder, names, listed):
    """By vLLM's loader and by us. None for a refusal."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    from vllm_accel.methods.reader import read

    weights = load_file(f"{plain(folder)}/model.safetensors")
    (folder / "model.safetensors").unlink()
    for name in names:
        (torch.save if name.endswith(".bin") else save_file)(weights, folder / name)
        (folder / f"._{name}").write_bytes(APPLE_DOUBLE)
    if listed:
        index = {"weight_map": {name: name for name in listed}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    try:
        prepare = DefaultModelLoader(LoadConfig())._prepare_weights
        theirs = {Path(file).name for file in prepare(str(folder), None, None, True, None)[1]}
    except (RuntimeError, FileNotFoundError):
        theirs = None
    ours = read(str(folder)).tensors
    return theirs, ours and {each.file for each in ours.values()}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return isolated(outcomes, tmp_path_factory.mktemp("drafts"))


def test_what_was_assumed_is_logged_and_reaches_other_processes(found):
    assert [line for line in found["nested"]["log"] if "eagle_config" in line] == [
        "Aux layers:  2, 3, 7 (from the draft's eagle_config, reading layers 1, 2 and 6 as outputs)"
    ]
    assert (found["nested"]["ids"], found["nested"]["layers"].guessed) == ([2, 3, 7], True)


def test_a_refusal_has_a_line_for_each_problem(found):
    first, second = found["two faults"]["error"].splitlines()
    assert "fc takes 3 hidden states, but its config names layers 2 and 4" in first
    assert "no d2t" in second


def test_report_mode_only_logs(found):
    assert (found["report"]["ids"], found["report"]["head"]) == (None, 16)
    log = "\n".join(found["report"]["log"])
    assert "Would follow this plan, but VLLM_ACCEL_MODE is report:" in log
    assert "overrule its config: head_dim is 32" in log
    assert "Would refuse to start: The draft takes aux hidden states" in log


@pytest.mark.parametrize("case", ["dummy", "quantised", "vendor's class"])
def test_what_cannot_be_judged_passes_with_one_line(found, case):
    [line] = [each for each in found[case]["log"] if each.startswith("Note:")]
    assert "not checked" in line


def test_a_vendors_class_keeps_its_config(found):
    assert found["vendor's nested ids"]["ids"] is None


@pytest.mark.parametrize("case", ["short", "short, dynamic", "short, vendor's"])
def test_a_short_draft_is_made_as_long_as_the_server(found, case):
    assert found[case]["lengths"] == (128, 128, 128)


def test_a_wrong_method_is_refused_with_the_right_one(found):
    assert 'Set "method": "eagle3"' in found["as eagle"]["error"]
    assert 'Set "method": "eagle",' in found["eagle-1 as eagle3"]["error"]
    assert found["eagle-1"]["method"] == "eagle"


def test_without_a_method_the_tensors_decide(found):
    assert (found["unnamed"]["method"], found["unnamed"]["ids"]) == ("eagle3", [2, 3, 7])


def test_untrained_embeddings_draw_a_warning(found):
    assert any("embed_tokens differ" in line for line in found["embeddings"]["log"])


def test_a_draft_in_the_targets_subfolder_is_read_where_vllm_looks_there(found):
    assert ["no d2t" in error for error in found["subfolders"]] == [LINE >= "0.35"] * 2


def test_we_choose_the_files_that_vllm_does(found):
    theirs, ours = zip(*found["files"], strict=True)
    assert ours == theirs
    assert (theirs[3] is None) == (LINE >= "0.35")
