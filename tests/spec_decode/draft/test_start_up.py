"""The reader where vLLM builds its config, before any worker starts."""

import logging
import os
import pickle
from unittest import mock

import pytest
import torch

from tests.patches.configs import engine_config
from tests.spec_decode.draft.published import IDS, plain
from tests.support.isolated import isolated
from tests.support.targets import tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
NO_FC = {"fc.weight": None}


def outcomes(root):
    from vllm import ModelRegistry

    from vllm_accel.startup.seams import plan_of

    folders = (root / str(number) for number in range(100))

    def outcome(config=None, tensors=None, env=None, **engine_args):
        folder, log = next(folders), []
        speculative = {"method": "eagle3", "model": plain(folder, config, tensors)}
        before = {file: file.read_bytes() for file in folder.iterdir()}

        def record(logger, record):
            if logger.name.endswith("startup.policy"):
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
        }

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
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return isolated(outcomes, tmp_path_factory.mktemp("drafts"))


def test_what_was_assumed_is_logged_and_reaches_other_processes(found):
    assert [line for line in found["nested"]["log"] if "eagle_config" in line] == [
        "Aux layers:  2, 3, 7 (a guess): eagle_config names layers 1, 2 and 6, taken as outputs "
        "because the first is 1, which is only a hint"
    ]
    assert (found["nested"]["ids"], found["nested"]["layers"].guessed) == ([2, 3, 7], True)


def test_a_refusal_has_a_line_for_each_problem(found):
    first, second = found["two faults"]["error"].splitlines()
    assert "fc takes 3 hidden states, but its config names layers 2 and 4" in first
    assert "no d2t" in second


def test_report_mode_only_logs(found):
    assert (found["report"]["ids"], found["report"]["head"]) == (None, 16)
    log = "\n".join(found["report"]["log"])
    assert "Would follow this plan, but only reports:" in log
    assert "overrule its config: head_dim is 32" in log
    assert "Would refuse to start: The draft takes aux hidden states" in log


@pytest.mark.parametrize("case", ["dummy", "quantised", "vendor's class"])
def test_what_cannot_be_judged_passes_with_one_line(found, case):
    [line] = [each for each in found[case]["log"] if each.startswith("Note:")]
    assert "not checked" in line


def test_a_vendors_class_keeps_its_config(found):
    assert found["vendor's nested ids"]["ids"] is None
