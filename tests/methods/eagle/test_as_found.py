"""Drafts as people have them: in odd folders, for other methods, or at odds with themselves."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.methods.eagle.published import APPLE_DOUBLE, LLAMA, eagle_1, plain, write
from tests.support.targets import VOCABULARY, WIDTH, tiny
from vllm_accel.checkpoint import tensors
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.findings import Severity
from vllm_accel.methods import DRAFT_MODEL, EAGLE, EAGLE3, length
from vllm_accel.methods.draft import wrong_method
from vllm_accel.methods.eagle import fields, fit
from vllm_accel.methods.reader import read

TARGET = fit.Target(WIDTH, VOCABULARY)
QUANTISED = {"quantization_config": {"quant_method": "fp8"}}


def findings(folder, target=TARGET, beside=None):
    draft = read(str(folder), target=beside and (lambda: Folder.at("target", beside)))
    return {each.id: each for each in fit.findings(draft, target, fields.KNOWN)}


def saved(folder):
    return load_file(f"{folder}/model.safetensors")


def test_hidden_files_are_not_weights(tmp_path):
    before = read(plain(tmp_path))
    for name in ("._model.safetensors", "._pytorch_model.bin", ".half.safetensors"):
        (tmp_path / name).write_bytes(APPLE_DOUBLE)
    assert read(str(tmp_path)) == before


@pytest.mark.parametrize("strict", [False, True])
def test_a_stale_index_is_refused_only_where_vllm_would(tmp_path, monkeypatch, strict):
    monkeypatch.setattr(tensors, "vllm_needs_every_listed_file", lambda: strict)
    listed = dict.fromkeys(saved(plain(tmp_path)), "model.safetensors") | {"x": "old.safetensors"}
    (tmp_path / tensors.INDEX).write_text(json.dumps({"weight_map": listed}))
    assert ("lacks 'old.safetensors'" in str(read(str(tmp_path)).uninspected)) == strict
    assert list(findings(tmp_path)) == ([] if strict else ["draft-index-stale"])


@pytest.mark.parametrize("config", [{}, QUANTISED, {"architectures": ["Qwen2ForCausalLM"]}])
def test_the_method_is_told_from_the_tensors(tmp_path, config):
    whole = write(tmp_path / "whole", LLAMA | config, saved(tiny("llama").path))
    folders = {
        EAGLE3: plain(tmp_path / "three", config),
        EAGLE: eagle_1(tmp_path / "one", config),
        DRAFT_MODEL: whole,
    }
    for method, folder in folders.items():
        draft = read(folder)
        assert wrong_method(draft, method, fields.KNOWN) is None
        wrong = wrong_method(draft, EAGLE if method is EAGLE3 else EAGLE3, fields.KNOWN)
        assert f'Set "method": "{method.name}"' in wrong.message


def test_what_may_serve_under_another_method_is_let_through(tmp_path):
    final_state = plain(tmp_path / "a", {"eagle_config": {"use_aux_hidden_state": False}})
    assert wrong_method(read(final_state), EAGLE, ()) is None
    vendors = eagle_1(tmp_path / "b", {"architectures": ["OwnEagle3"]})
    assert wrong_method(read(vendors), EAGLE3, ["OwnEagle3"]) is None


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        (lambda table: table, False),
        (lambda table: table.bfloat16(), False),
        (lambda table: torch.cat([table, table[:8]]).half(), False),
        (lambda table: table + 0.1 * table.roll(1, 0), False),
        (lambda table: table.roll(1, 0).bfloat16(), True),
        (torch.zeros_like, True),
        (lambda table: table * torch.nan, True),
    ],
    ids=["copied", "rounded", "padded", "tuned", "untrained", "zeros", "nan"],
)
def test_embeddings_are_held_against_the_targets(tmp_path, change, differs):
    target = tiny("llama")
    plain(tmp_path, tensors={"embed_tokens.weight": change(target.embeddings())})
    found = findings(tmp_path, beside=target.path).get("draft-embeddings-differ")
    assert bool(found) == differs
    assert not found or "remove embed_tokens.weight from a copy" in found.message


def test_only_the_targets_shard_with_the_embeddings_is_opened(tmp_path):
    table = tiny("llama").embeddings()
    save_file({"model.embed_tokens.weight": table}, tmp_path / "a.safetensors")
    (tmp_path / "b.safetensors").write_text("unread")
    listed = {"model.embed_tokens.weight": "a.safetensors", "other": "b.safetensors"}
    (tmp_path / tensors.INDEX).write_text(json.dumps({"weight_map": listed}))
    draft = plain(tmp_path / "draft", tensors={"embed_tokens.weight": table.roll(1, 0)})
    assert list(findings(draft, beside=tmp_path)) == ["draft-embeddings-differ"]


@pytest.mark.parametrize("config", [{}, QUANTISED])
def test_another_vocabulary_is_a_problem_and_padding_is_not(tmp_path, config):
    plain(tmp_path, config | {"vocab_size": 128256, "bos_token_id": 128000, "eos_token_id": [1]})
    qwen = fit.Target(WIDTH, 151936, special_tokens=frozenset({151643, 151645}))
    extended = replace(qwen, special_tokens=frozenset({128000, 128258}))
    for target, unconfirmed in ((qwen, False), (extended, True)):
        [found] = findings(tmp_path, target).values()
        assert (found.severity, found.unconfirmed) == (Severity.REFUSAL, unconfirmed)
    assert list(findings(tmp_path, replace(qwen, vocab_size=129024))) == ["draft-vocabulary-size"]


@pytest.mark.parametrize(
    ("name", "change", "doubt"),
    [
        ("t2d", lambda marks: marks.roll(1), "d2t and its t2d name different tokens"),
        ("t2d", lambda marks: marks[:100].clone(), "d2t and its t2d name different tokens"),
        ("d2t", lambda offsets: offsets - (offsets > 9).long(), "d2t"),
        ("d2t", lambda offsets: -torch.arange(len(offsets)), "d2t names a token twice"),
        ("d2t", lambda offsets: offsets.float(), None),
        ("t2d", lambda marks: marks.long(), None),
    ],
)
def test_the_two_maps_must_agree(tmp_path, name, change, doubt):
    found = findings(plain(tmp_path, tensors={name: change(saved(plain(tmp_path))[name])}))
    assert list(found) == (["draft-d2t-inconsistent"] if doubt else [])
    assert all(doubt in each.message for each in found.values())


def test_a_tensor_that_is_there_twice_must_agree(tmp_path):
    norm = saved(plain(tmp_path))["midlayer.hidden_norm.weight"]
    assert findings(plain(tmp_path, tensors={"layers.0.hidden_norm.weight": norm})) == {}
    save_file({"model.norm.weight": torch.zeros(WIDTH)}, tmp_path / "older.safetensors")
    assert "'norm.weight' twice" in findings(tmp_path)["draft-tensors-twice"].message


def test_an_unknown_activation_is_refused(tmp_path):
    assert findings(plain(tmp_path, {"hidden_act": "GELU_new"})) == {}
    assert list(findings(plain(tmp_path, {"hidden_act": "gleu"}))) == ["draft-activation"]


def test_a_draft_that_is_long_enough_keeps_its_config():
    yarn = {"rope_type": "yarn", "factor": 4.0, length.ORIGINAL: 128}
    for config in ({}, LLAMA, LLAMA | {"rope_parameters": yarn}):
        assert length.stretched(config, 512) == config
    assert length.stretched({}, 4096) == {length.LENGTH: 4096}
