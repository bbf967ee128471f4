"""The stored result: its file, its key, and its place in the choice of a backend."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.simulated import cases
from tests.simulated.cases import Case, run_cases
from tests.simulated.rocm import on_rocm
from tests.support.engines import inspect_models_in_process
from tests.support.line import LINE
from vllm_accel.plan.tuned_results import Key, Measured, UnusableResult, Winner, load
from vllm_accel.releases import pinned_set
from vllm_accel.selection.options import Candidate, Options, RequestedBackend
from vllm_accel.selection.ranking import choose, contenders

KEY = Key({"device": "MI300X"}, {"vllm": "0.35.0"})
WINNER = Winner(3, "ACCEL_VERIFY", None, ((1, 1.2), (5, 1.6)))
STORED = Measured(KEY, (WINNER, Winner(7, "ROCM_ATTN", "ACCEL_VERIFY", ((1, 2.0),))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_comes_back_as_it_was_stored(tmp_path, encoding):
    (tmp_path / KEY.file_name).write_text(STORED.to_json(), encoding, newline="\r\n")
    assert load(tmp_path, KEY) == STORED
    assert load(tmp_path, replace(KEY, setup={"device": "MI325X"})) is None


def test_a_change_to_our_kernels_outdates_only_the_results_that_chose_them(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_accel.plan.tuned_results.KERNELS", 99)
    (tmp_path / KEY.file_name).write_text(STORED.to_json().replace("ACCEL_VERIFY", "TRITON_ATTN"))
    assert load(tmp_path, KEY).nearest(3).backend == "TRITON_ATTN"
    (tmp_path / KEY.file_name).write_text(STORED.to_json())
    with pytest.raises(UnusableResult, match="kernels was 1 and is 99"):
        load(tmp_path, KEY)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"0.35.0"', '"0.23.0"', r"stale \(vllm was 0.23.0 and is 0.35.0\)"),
        ('"format": 1', '"format": 2', "format"),
        ('"winners"', "", "damaged"),
        ("MI300X", "MI250", "damaged"),
        ("1.6", "NaN", "damaged"),
        ('"ROCM_ATTN"', "7", "damaged"),
    ],
)
def test_a_stale_or_damaged_file_says_so(tmp_path, old, new, cause):
    (tmp_path / KEY.file_name).write_text(STORED.to_json().replace(old, new))
    with pytest.raises(UnusableResult, match=cause):
        load(tmp_path, KEY)


ANY_JSON = st.recursive(
    st.none() | st.floats() | st.text(max_size=2), lambda inner: st.lists(inner, max_size=2)
)


@given(st.data(), ANY_JSON)
def test_no_damage_raises_another_error(tmp_path_factory, data, value):
    stored = holder = json.loads(STORED.to_json())
    while True:
        place = data.draw(st.sampled_from(list(holder) if type(holder) is dict else [0, -1]))
        if not isinstance(holder[place], dict | list) or data.draw(st.booleans()):
            break
        holder = holder[place]
    holder[place] = value
    folder = tmp_path_factory.getbasetemp()
    (folder / KEY.file_name).write_text(json.dumps(stored))
    try:
        found = load(folder, KEY)
    except UnusableResult:
        return
    assert found.nearest(3).break_even_at(2) > 0


def test_break_even_between_and_beyond_the_measurements():
    assert [WINNER.break_even_at(n) for n in (0.5, 2, 5, 99)] == pytest.approx([1.2, 1.3, 1.6, 1.6])


def test_a_winner_that_no_longer_fits_yields_to_the_rules():
    candidates = Candidate("TRITON_ATTN"), Candidate("ACCEL_VERIFY", ("no sinks",))
    choice = choose(Options("target", "MI300X", candidates, tuned="ACCEL_VERIFY"))
    assert choice.backend == "TRITON_ATTN"
    assert "'ACCEL_VERIFY', which does not suit this target" in choice.findings[0].message


def test_a_named_backend_has_no_contenders():
    candidates = Candidate("A"), Candidate("B")
    named = Options("target", "CPU", candidates, (RequestedBackend("B", "it"),))
    assert contenders(named) == [candidates[1]]


AITER = {"VLLM_ROCM_USE_AITER": "1"}
CASES = {
    "same": Case(),
    "longer": Case(tokens=6),
    "named": Case(env={"VLLM_ACCEL_ATTENTION_BACKEND": "TRITON_ATTN"}),
    "replicas": Case(args={"data_parallel_size": 2}),
    "auto": Case(env={"VLLM_ACCEL_DRAFT_LENGTH": "auto"}),
    "no draft": Case(draft=None),
    "other shape": Case(shape={"num_hidden_layers": 40}),
    "other cache": Case(args={"kv_cache_dtype": "fp8"}),
    "other ranks": Case(args={"tensor_parallel_size": 2}),
    "other flags": Case(env=AITER),
}


def with_a_stored_result():
    from vllm_accel.compat.configs import Setup
    from vllm_accel.plan import tuned
    from vllm_accel.platforms.catalog import current_card
    from vllm_accel.tools.tune import candidates

    inspect_models_in_process()
    with tempfile.TemporaryDirectory() as folder:
        env = {"VLLM_ACCEL_TUNING_DIR": folder}
        with cases.as_a_new_process(AITER):
            config = cases.engine_config(Case(), Path(folder))
            setup, card = Setup.from_config(config), current_card()
            found = {length: candidates.contenders(config, length) for length in (0, 3)}
        with cases.as_a_new_process({}):
            key = tuned.key(setup, card)
        file = Path(folder, key.file_name)
        file.write_text(replace(STORED, key=key).to_json())
        found |= run_cases({name: replace(c, env=c.env | env) for name, c in CASES.items()})
        file.write_text(replace(STORED, key=replace(key, versions={"vllm": "0.1"})).to_json())
        return found | run_cases({"stale": Case(env=env)})


@pytest.mark.slow
@pytest.mark.every_line
def test_on_rocm_selection_prefers_the_winner_to_the_rules():
    aiter = pinned_set("rocm", LINE).pins["amd-aiter"][0]
    found = on_rocm(with_a_stored_result, aiter=aiter)
    assert {"ACCEL_VERIFY", "ROCM_AITER_FA", "ROCM_ATTN", "TRITON_ATTN"} <= set(found[3])
    assert "ACCEL_MLA" not in found[3]
    assert next(iter(found[3])) != "ROCM_ATTN"
    assert "ACCEL_VERIFY" in found[3]["TRITON_ATTN"]
    assert set(found[0]) >= set(found[3])

    by_the_rules = "RocmAttentionBackend" if LINE == "0.23" else "TritonAttentionBackend"
    assert found["same"].backends == ("AccelVerifyBackend", by_the_rules)
    assert "vllm-accel tune measured it fastest here" in found["same"].log[0]
    assert found["longer"].backends == ("RocmAttentionBackend", "AccelVerifyBackend")
    assert found["named"].target == "TritonAttentionBackend"
    for name in [*list(CASES)[5:], "stale"]:
        assert found[name].target not in (None, "AccelVerifyBackend"), name
        assert len(found[name].warnings) == (name == "stale"), name
    assert found["replicas"].backends == found["auto"].backends == found["same"].backends
    missed = [name for name in CASES if "No result of" in found[name].log[0]]
    assert missed == list(CASES)[6:]
    assert "is stale (vllm was 0.1" in found["stale"].warnings[0]
