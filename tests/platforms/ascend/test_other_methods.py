"""What is mended for Eagle3 on Ascend is mended for MTP and DFlash too."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.methods.pairs import LENGTH, Pair, pair
from tests.methods.serving import serve
from tests.methods.test_in_the_engine import proposals_of
from tests.platforms.ascend import serving
from tests.platforms.ascend.test_drafting import only, survey
from tests.simulated.ascend import on_card
from tests.support.isolated import IsolatedError
from tests.support.line import LINE
from tests.support.targets import WIDTH

pytestmark = [pytest.mark.slow, pytest.mark.every_line]


def changed(name, folder, change):
    """Copy a pair, with what `change` makes of the target's tensors."""
    copy = Pair(shutil.copytree(pair(name).folder, folder / "pair"))
    file = copy.path / "model.safetensors"
    save_file({key: each.contiguous() for key, each in change(load_file(file)).items()}, file)
    return copy


def start(*args, **engine_args):
    llm, runner = serving.start(*args, **engine_args)
    if LINE != "0.35" and runner.model_config.use_mla:
        draft = runner.drafter.model  # vLLM calls its `forward` directly, past any hook.
        draft.forward = partial(with_its_angles_checked, draft.forward)
    return llm


def with_its_angles_checked(forward, **inputs):
    """A draft that has learnt its answers by heart gives them with wrong angles too."""
    from vllm.forward_context import get_forward_context
    from vllm_ascend.ops.rotary_embedding import get_cos_and_sin_mla

    if step := next(iter(get_forward_context().attn_metadata.values())).decode:
        cos, _ = get_cos_and_sin_mla(inputs["positions"][: len(step.cos)])
        assert step.cos.equal(cos), "another step's angles"
    return forward(**inputs)


def share_of_plain_proposals(tiny, method, without="", **engine_args):
    """Compare with plain torch, except where vllm-ascend reads rejected tokens: see judging.py."""
    env = {"VLLM_ACCEL_DISABLE_PATCHES": without}
    served = on_card(serve, tiny, tiny.speculative_config(method), start, env=env, **engine_args)
    assert served.answers == tiny.reference["answers"]
    wanted, agreeing = proposals_of(tiny.reference), []
    if method == "mtp" and LINE == "0.23":  # vllm-ascend has mended this before vLLM.
        wanted = tiny.reference["proposals"]["normed"]
    texts = [known for known, _ in served.proposals]
    for known, draft in served.proposals:
        after_no_rejection = (
            known[: -LENGTH - 1] in texts or known[:-1] in tiny.reference["prompts"]
        )
        right = wanted[str(known)][: LENGTH if after_no_rejection or method != "mtp" else 1]
        agreeing.append(draft[: len(right)] == right)
    return sum(agreeing) / len(agreeing)


@pytest.fixture
def headless_mtp(tmp_path):
    if LINE == "0.18":  # It loads such a checkpoint only if it is quantised.
        return pair("mtp")

    def without_its_copy(weights):
        return {name: each for name, each in weights.items() if "shared_head.head" not in name}

    return changed("mtp", tmp_path, without_its_copy)


def test_an_mtp_head_with_mla_and_no_lm_head_proposes_as_plain_torch(headless_mtp):
    assert share_of_plain_proposals(headless_mtp, "mtp") == 1


@survey
@only("0.18", "0.23")
def test_without_its_patch_it_turns_by_the_wrong_positions(headless_mtp):
    with pytest.raises(IsolatedError, match="AssertionError: another step's angles"):
        share_of_plain_proposals(headless_mtp, "mtp", "ascend-draft-rope")


@survey
@only("0.23")
def test_without_its_patch_it_has_no_lm_head(headless_mtp):
    assert share_of_plain_proposals(headless_mtp, "mtp", "ascend-draft-head") < 0.1


@pytest.fixture
def rotated(tmp_path):
    """The rotation is a permutation, which the norms can follow, so no weight is rounded."""
    rotation = torch.eye(WIDTH).roll(1, dims=0)

    def rotate(weights):
        writes = ("o_proj.weight", "down_proj.weight")
        return {
            name: rotation.T @ each if name.endswith(writes) else each @ rotation
            for name, each in weights.items()
        }

    tiny = changed("dflash on Llama", tmp_path, rotate)
    save_file({"global_rotation": rotation}, tmp_path / "rotation.safetensors")
    description = dict.fromkeys(load_file(tiny.path / "model.safetensors"), "FLOAT")
    where = {"rotation_map": {"global_rotation": "../../rotation.safetensors"}}
    description["optional"] = {"quarot": where}
    (tiny.path / "quant_model_description.json").write_text(json.dumps(description))
    return tiny


@only("0.23", "0.35")
@pytest.mark.parametrize("without", ["", pytest.param("ascend-draft-rotation", marks=survey)])
def test_dflash_sees_through_a_rotated_target(rotated, without):
    share = share_of_plain_proposals(rotated, "dflash", without, dtype="float16")
    assert share < 0.1 if without else share > 0.9


@only("0.35")
def test_an_mtp_head_of_several_modules_serves_chunked_prompts_with_lookup(tmp_path):
    def with_a_second_module(weights):
        first = {name: each for name, each in weights.items() if ".layers.2." in name}
        return weights | {name.replace(".2.", ".3.", 1): w.clone() for name, w in first.items()}

    tiny = changed("mtp on GLM", tmp_path, with_a_second_module)
    config = json.loads((tiny.path / "config.json").read_text())
    (tiny.path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 2}))

    def answer():
        from tests.support import engines
        from vllm_accel import guard

        llm, runner = serving.start(tiny, tiny.speculative_config("mtp", num_speculative_tokens=2))
        answers = engines.greedy(llm, tiny.reference["prompts"])
        lookahead = len(runner.req_states.next_prefill_tokens)
        return type(runner.speculator).__name__, lookahead, answers, guard.failures

    outcome = on_card(answer, env={"VLLM_ACCEL_DRAFT_LOOKUP": "on"})
    assert outcome == ("AscendMultiModuleMTPSpeculator", 2, tiny.reference["answers"], {})
