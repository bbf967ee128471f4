"""The reader and its verdicts, without vLLM."""

import json
import re
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.methods.eagle import published, sparse
from tests.methods.eagle.published import IDS, LLAMA, plain
from tests.plan import made_up
from tests.support.targets import DEPTH, VOCABULARY, WIDTH
from vllm_accel.checkpoint import CheckpointError, Uninspectable
from vllm_accel.findings import Severity
from vllm_accel.methods import EAGLE3, aux_layers
from vllm_accel.methods.base import Pairing
from vllm_accel.methods.draft import unread
from vllm_accel.methods.eagle import fields, fit
from vllm_accel.methods.reader import read

TARGET = fit.Target(WIDTH, VOCABULARY)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SIZE = LLAMA["draft_vocab_size"]


def verdict(folder, target=TARGET):
    """The problems and the doubts."""
    try:
        draft = read(str(folder))
    except CheckpointError as error:
        return [str(error)], []
    found = fit.findings(draft, target, fields.KNOWN)
    if draft.uninspected and not isinstance(draft.uninspected, Uninspectable):
        found.append(unread("weights", draft.uninspected))
    json.dumps(fit.config_for_vllm(draft, target))
    kinds = Severity.REFUSAL, Severity.WARNING
    return tuple([each.message for each in found if each.severity is kind] for kind in kinds)


@pytest.mark.parametrize("write", published.ALL)
def test_each_dialect_is_told_and_has_nothing_against_it(tmp_path, write):
    made, draft = write(tmp_path), read(str(tmp_path))
    assert (draft.dialect, verdict(tmp_path)) == (made.dialect, ([], []))
    if made.ids:
        assert aux_layers.interpret(draft.claims, DEPTH).ids == made.ids
        assert draft.state_count(WIDTH) == len(made.ids)


def test_the_tensors_overrule_the_config(tmp_path):
    published.angelslim(tmp_path)
    assert set(read(str(tmp_path)).corrections) == {
        "head_dim is 32",
        "tie_word_embeddings is False",
        "use_qk_norm is False",
    }
    plain(tmp_path, {"fc_norm": True}, {"input_norm.weight": torch.ones(3 * WIDTH)})
    assert read(str(tmp_path)).corrections == ("norm_before_fc is True", "fc_norm is False")


def offsets(value):
    return {"d2t": torch.full([SIZE], value)}


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({IDS: [2, 4]}, {}, "fc takes 3 hidden states, but its config names layers 2 and 4"),
        ({"eagle_config": {IDS: [2, 3, 4, 5]}}, {}, "fc takes 3 .* layers 2, 3, 4 and 5"),
        ({}, {"fc.weight": torch.ones(WIDTH, 2 * WIDTH)}, "fc takes 2 .* names no layers"),
        ({}, {"fc.weight": None}, "no matrix fc.weight"),
        ({}, {"d2t": None}, "pruned to 192 of 256 tokens, but it has no d2t"),
        ({}, offsets(65), "d2t points to token 256, but the vocabulary has 256"),
        ({}, offsets(-1), "d2t points to token -1"),
        ({}, {"d2t": torch.ones(7).long()}, r"d2t is \[7\], but .* imply \[192\]"),
        ({}, {"lm_head.weight": None}, "pruned, but it has no lm_head"),
        ({}, {"midlayer.mlp.up_proj.weight": None}, "lacks layers.0.mlp.up_proj.weight"),
        ({"num_attention_heads": 3}, {}, r"q_proj.weight is \[128, 128\], but .* \[96, 128\]"),
        ({"hidden_size": "wide", IDS: [2, 4.5]}, {}, "hidden_size is 'wide', but .*; eagle_aux"),
        ({"eagle_config": [1]}, {}, "eagle_config is .*, but must be an object"),
        ({"norm_output": "maybe"}, {}, "must be true or false"),
    ],
)
def test_a_draft_that_cannot_work_has_one_problem_that_names_the_cause(
    tmp_path, config, tensors, cause
):
    [problem], _ = verdict(plain(tmp_path, config, tensors))
    assert re.search(cause, problem)


@pytest.mark.parametrize("ids", [[2, 4, 5], [1, 2, 4, 5]], ids=["3x64", "4x64 is 2x128"])
def test_fc_for_another_hidden_size_names_both(tmp_path, ids):
    plain(tmp_path, {IDS: ids}, state_count=len(ids))
    problems, _ = verdict(tmp_path, fit.Target(128, VOCABULARY))
    assert "fc was made for a target of hidden size 64, but this target's is 128" in problems[0]


def test_every_problem_is_found_at_once(tmp_path):
    problems, _ = verdict(plain(tmp_path, {IDS: [2, 4]}, {"d2t": None}))
    assert ["fc takes" in problems[0], "no d2t" in problems[1]] == [True, True]


def test_the_variable_supplies_ids_that_the_config_lacks(tmp_path):
    target = made_up.model(hidden_size=WIDTH, vocab_size=VOCABULARY, max_length=8)
    draft = read(plain(tmp_path, state_count=4))
    for chosen, ids in ((False, ["draft-fc-count"]), (True, [])):
        _, findings = EAGLE3.plan_draft(Pairing(draft, target, layers_chosen=chosen))
        assert [finding.id for finding in findings] == ids
    assert fit.config_for_vllm(draft, TARGET)[fields.COUNT_KEY] == 4


@pytest.mark.parametrize(
    ("config", "tensors", "doubt"),
    [
        ({}, {"medusa\n.weight": torch.ones(2)}, r"no use for the draft's 'medusa\n.weight'"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "no use for the draft's 'fc."),
        ({}, {"norm.weight": None}, "lacks norm.weight"),
        ({}, offsets(0), "d2t is all zeros"),
        ({"vocab_size": 320}, {}, "vocabulary of 320 tokens, and the target's has 256"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, {}, "as if use_mtp_layernorm were false"),
    ],
)
def test_what_may_still_work_is_only_reported(tmp_path, config, tensors, doubt):
    problems, [found] = verdict(plain(tmp_path, config, tensors))
    assert problems == []
    assert doubt in found


@pytest.mark.parametrize(
    ("config", "tensors", "why"),
    [
        ({"architectures": ["LlamaForCausalLMVwnEagle3"], "hidden_size": []}, {}, "no dialect"),
        ({"quantization_config": {"quant_method": "quark"}}, {}, "quantised"),
        ({}, {"lm_head.weight": torch.ones(3, 3).to(torch.float8_e4m3fn)}, "quantised"),
        ({}, {"fc.weight_scale": torch.ones(3)}, "quantised"),
    ],
)
def test_what_cannot_be_judged_passes(tmp_path, config, tensors, why):
    folder = plain(tmp_path, config, {"fc.weight": None} | tensors)
    assert verdict(folder) == ([], [])
    assert why in str(read(folder).uninspected)


def test_a_whole_head_that_is_padded_less_than_the_target_needs_no_map(tmp_path):
    published.modelopt(tmp_path)
    problems, _ = verdict(tmp_path, fit.Target(WIDTH, VOCABULARY + 64))
    assert problems == []


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def test_a_pickle_gives_the_same_map_as_safetensors(tmp_path):
    in_safetensors = read(plain(tmp_path)).vocabulary_map
    as_pickle(tmp_path)
    assert read(str(tmp_path)).vocabulary_map == in_safetensors
    assert in_safetensors.highest > SIZE


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


def test_a_pickle_runs_no_code(tmp_path):
    published.write(tmp_path, LLAMA)
    torch.save({"fc.weight": RunsCode(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    [problem], _ = verdict(tmp_path)
    assert "holds more than tensors" in problem
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "is empty"),
        (lambda _: LFS, "Git LFS pointer"),
        (lambda data: data[:-20], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda _: b"<!DOCTYPE html><title>Sign in</title>", "is not"),
    ],
)
def test_a_damaged_file_gets_one_line(tmp_path, file, damage, cause):
    plain(tmp_path)
    if file.endswith(".bin"):
        as_pickle(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    [problem], _ = verdict(tmp_path)
    assert file in problem
    assert cause in problem
    assert "\n" not in problem


def test_a_missing_shard_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_accel.checkpoint.tensors.vllm_needs_every_listed_file", lambda: True)
    published.specforge(tmp_path)
    (tmp_path / "model-1.safetensors").unlink()
    assert "lacks 'model-1.safetensors'" in verdict(tmp_path)[0][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ids", [["2", " 3", "6"], [2.0, 3.0, 6.0], "2, 3, 6", "[2,3,6]"])
def test_a_config_saved_in_another_way_reads_the_same(tmp_path, encoding, ids):
    clean = read(plain(tmp_path, {IDS: [2, 3, 6]})).config
    text = json.dumps(LLAMA | {IDS: ids, "rms_norm_eps": "1e-5"}, indent="\t")
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert read(str(tmp_path)).config == clean


def peak_memory(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_draft_ten_times_the_size_takes_no_more_memory(tmp_path):
    peaks = []
    for inner in (14336, 143360):
        config = sparse.draft_config(hidden_size=4096, intermediate_size=inner)
        found, peak = peak_memory(verdict, sparse.draft(tmp_path, config), fit.Target(4096, 128256))
        assert found == ([], [])
        peaks.append(peak)
    assert (tmp_path / "model.safetensors").stat().st_size > 3 << 30
    assert peaks[1] < 1.1 * peaks[0] < 4 << 20


@pytest.mark.parametrize(
    ("file", "start", "size", "cause"),
    [
        ("config.json", b"{", 1 << 30, "the limit is 16,777,216"),
        ("config.json", b'{"a":' * 65 + b"1" + b"}" * 65, 0, "more than 64 levels"),
        ("config.json", b"[" * 100_000, 0, "more than 64 levels"),
        ("model.safetensors", (1 << 30).to_bytes(8, "little") + b"{", 2 << 30, "100,000,000"),
    ],
    ids=["config", "nesting", "endless nesting", "header"],
)
def test_an_oversized_file_is_refused_without_being_read(tmp_path, file, start, size, cause):
    plain(tmp_path)
    with (tmp_path / file).open("wb") as stream:
        stream.write(start)
        stream.truncate(size or None)
    ([problem], _), peak = peak_memory(verdict, tmp_path)
    assert cause in problem
    # Python's parser goes as deep as it may before it gives up: on 3.14, as far as the C stack.
    assert peak < (8 if start.startswith(b"[") else 1) << 20


def test_dummy_weights_and_absent_ones_are_not_held_against_it(tmp_path):
    assert isinstance(read(published.write(tmp_path, LLAMA)).uninspected, Uninspectable)
    (tmp_path / "model.safetensors").write_bytes(LFS)
    assert isinstance(read(str(tmp_path), load_format="dummy").uninspected, Uninspectable)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | st.text("1,a"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just(IDS), inner),
    max_leaves=5,
)
KEYS = st.sampled_from(
    [
        *(*LLAMA, *fields.NORM_FLAGS, fields.COUNT_KEY, IDS, "eagle_config", "layer_types"),
        *("transformer_layer_config", "rope_parameters", "target_hidden_size", "q_lora_rank"),
        *("kv_lora_rank", "v_head_dim", "target_layer_ids", "attention_bias"),
    ]
)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    found = []
    for write in (published.modelopt, published.speculators, published.torchspec, published.eagle):
        write(folder := tmp_path_factory.mktemp("seed"))
        found.append((folder, {file: file.read_bytes() for file in folder.iterdir()}))
    return found


def restored(seed):
    folder, files = seed
    for file, data in files.items():
        file.write_bytes(data)
    return folder


def assert_judged_in_single_lines(folder):
    assert not [line for lines in verdict(folder) for line in lines if "\n" in line]


@settings(max_examples=200)
@given(st.integers(0, 2), st.dictionaries(KEYS, JSON, max_size=3), st.booleans())
def test_fuzzed_configs_are_judged(seeds, seed, changes, inside):
    file = restored(seeds[seed]) / "config.json"
    config = json.loads(file.read_text())
    (config.get("transformer_layer_config", config) if inside else config).update(changes)
    file.write_text(json.dumps(config))
    assert_judged_in_single_lines(file.parent)


SHAPES = st.lists(st.sampled_from([0, 1, 32, WIDTH, 3 * WIDTH, VOCABULARY]), max_size=3)


@settings(max_examples=200)
@given(st.integers(0, 2), st.data())
def test_fuzzed_headers_are_judged(seeds, seed, data):
    file = restored(seeds[seed]) / "model.safetensors"
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    for name in data.draw(st.lists(st.sampled_from(sorted(header)), max_size=4, unique=True)):
        entry = header.pop(name)
        part, value = data.draw(st.sampled_from(sorted(entry))), data.draw(SHAPES | JSON)
        renamed = data.draw(st.sampled_from([name, name, "d2t", "layers.9.x", "__metadata__"]))
        header[renamed] = entry | {part: value}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    assert_judged_in_single_lines(file.parent)


@settings(max_examples=100)
@given(
    st.integers(2, 3), st.dictionaries(st.integers(-1500, 1500), st.integers(0, 255), max_size=4)
)
def test_fuzzed_bytes_are_judged(seeds, seed, changes):
    [file] = (each for each in restored(seeds[seed]).iterdir() if each.suffix != ".json")
    content = bytearray(file.read_bytes())
    for place, byte in changes.items():
        content[place] = byte
    file.write_bytes(content)
    assert_judged_in_single_lines(file.parent)
