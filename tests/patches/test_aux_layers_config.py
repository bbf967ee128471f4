"""Aux layers at configuration time, and the compile-cache key."""

import os

import pytest

from tests.patches.configs import STOCK, draft_ids, eagle3, engine_config, refusal
from tests.support.isolated import isolated
from tests.support.line import LINE
from tests.support.targets import tiny
from vllm_accel.methods.eagle.fields import IDS_KEY

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
TOO_DEEP = [2, 30, 58]
ONE_LAYER = {"num_hidden_layers": 1}


def cut_to_one_layer(config):
    config.num_hidden_layers = 1
    return config


def outcomes(folder):
    """For each case the ids that the runner will read, or the refusal."""

    def outcome(ids, chosen="", draft_fields=None, **engine_args):
        os.environ["VLLM_ACCEL_AUX_LAYERS"] = chosen
        speculative = eagle3(folder, ids, **draft_fields or {})
        try:
            return draft_ids(engine_config(tiny("llama"), speculative, **engine_args))
        except ValueError as error:
            return str(error)

    return {
        "fits": outcome([8, 0, 0]),
        "no ids": outcome(None),
        "too deep": outcome(TOO_DEEP),
        "other override": outcome(TOO_DEEP, hf_overrides={"rms_norm_eps": 1e-6}),
        "dummy": outcome(TOO_DEEP, load_format="dummy"),
        "cut": outcome(TOO_DEEP, hf_overrides=ONE_LAYER),
        "cut by a function": outcome(TOO_DEEP, hf_overrides=cut_to_one_layer),
        "cut, no ids": outcome(None, hf_overrides=ONE_LAYER),
        "takes no states": outcome(TOO_DEEP, "", {"eagle_config": {"use_aux_hidden_state": False}}),
        "chosen": outcome(TOO_DEEP, " 7, 1,3 "),
        "chosen over nested": outcome(None, "2,4,5", {"eagle_config": {IDS_KEY: [1, 2, 3]}}),
        "nested": outcome(None, "", {"eagle_config": {IDS_KEY: [1, 2, 6]}}),
        "chosen badly": outcome(None, "1,2,9"),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return isolated(outcomes, tmp_path_factory.mktemp("draft"))


def test_a_draft_that_fits_is_left_alone(found):
    assert (found["fits"], found["no ids"], found["takes no states"]) == ([8, 0, 0], None, TOO_DEEP)


@pytest.mark.parametrize("case", ["too deep", "other override"])
def test_real_weights_are_refused_with_the_ids_and_the_depth(found, case):
    assert "layers 2, 30 and 58, but the target has 8 layers" in found[case]


def test_ids_are_mapped_into_a_target_that_was_shrunk_on_purpose(found):
    assert found["dummy"] == [2, 4, 5]
    assert found["cut"] == found["cut by a function"] == found["cut, no ids"] == [0, 0, 0]


def test_nested_ids_reach_the_runner_as_inputs(found):
    assert found["nested"] == [2, 3, 7]


def test_the_variable_overrides_the_draft(found):
    assert (found["chosen"], found["chosen over nested"]) == ([7, 1, 3], [2, 4, 5])
    assert "VLLM_ACCEL_AUX_LAYERS names layers 1, 2 and 9" in found["chosen badly"]


def test_report_mode_logs_and_changes_nothing(tmp_path, capsys):
    found = isolated(outcomes, tmp_path, env={"VLLM_ACCEL_MODE": "report"})
    assert found["too deep"] == found["dummy"] == found["chosen"] == TOO_DEEP
    log = capsys.readouterr().out
    assert "Would refuse to start: The draft asks for hidden states from layers 2, 30" in log
    assert "Aux layers:  7, 1, 3 (from VLLM_ACCEL_AUX_LAYERS)" in log
    assert "Would patch" not in log


@pytest.mark.skipif(LINE < "0.35", reason="vLLM refuses Eagle3 with pipeline parallelism")
def test_pipeline_stages_refuse_only_an_order_that_they_would_lose(tmp_path):
    def check(ids):
        speculative = eagle3(tmp_path, ids)
        return refusal(engine_config, tiny("llama"), speculative, pipeline_parallel_size=2)

    ascending, unsorted = isolated(lambda: (check([0, 4, 8]), check([4, 2, 5])))
    assert ascending is None
    assert "--pipeline-parallel-size 1" in unsorted


def test_the_compile_key_changes_only_when_a_patch_is_needed(tmp_path):
    def keys():
        found = {}
        for name, ids in {"plain": [2, 4, 5], "ends": [0, 4, 8]}.items():
            config = engine_config(tiny("llama"), eagle3(tmp_path, ids))
            key = getattr(config, "compile_factors", None) or config.compute_hash
            found[name] = key(), config.additional_config
        return found

    ours, stock = isolated(keys), isolated(keys, env=STOCK)
    assert ours["plain"] == stock["plain"]
    assert ours["ends"][0] != stock["ends"][0]
    assert ours["ends"][1] == {}
