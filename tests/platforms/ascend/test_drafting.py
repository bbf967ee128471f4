"""Eagle3 in vllm-ascend's own worker, runner, proposer and attention, on the simulated card."""

import json

import pytest
from safetensors.torch import load_file, save_file

from tests.platforms.ascend.judging import judge
from tests.platforms.ascend.serving import serve
from tests.simulated.ascend import on_card
from tests.support import drafts
from tests.support.isolated import IsolatedError
from tests.support.line import LINE
from tests.support.targets import PROMPT_LENGTHS, VOCABULARY, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

OURS = "vllm_accel.platforms.ascend.platform.AscendPlatform"
FIRST_RUNNER = [
    "vllm_ascend.worker.model_runner_v1.NPUModelRunner",
    "vllm_ascend.spec_decode.eagle_proposer.AscendEagleProposer",
]
SECOND_RUNNER = [
    "vllm_ascend.worker.v2.model_runner.NPUModelRunner",
    "vllm_ascend.worker.v2.spec_decode.eagle.speculator.AscendEagleSpeculator",
]
ODD_IDS = (5, 0, 2, 2, 8)  # unsorted and repeated, with the first and the last boundary
# On 0.23 a prompt in chunks gives the draft a wrong token, which has a test of its own.
CHUNK = 128 if LINE == "0.23" else 32
survey = pytest.mark.survey


def only(*lines):
    return pytest.mark.skipif(LINE not in lines, reason=f"This holds on {' and '.join(lines)}.")


def drafted(target, draft, without=None, lent=None, speculative=None, **engine_args):
    """The verdict on each proposal of an engine that answers as transformers does."""
    env = {"VLLM_ACCEL_DISABLE_PATCHES": without} if without else {}
    config = draft.speculative_config(**speculative or {})
    engine_args = {"max_num_batched_tokens": CHUNK} | engine_args
    served = on_card(serve, target, config, env=env, **engine_args)
    assert served.classes == [OURS, *(SECOND_RUNNER if LINE == "0.35" else FIRST_RUNNER)]
    assert served.answers == target.answers
    assert not {"declined", "displaced"} & set(served.patches.values()), served.patches
    return judge(served, target, draft, **lent or {})


def assert_right(proposals):
    """Plain torch's logits, except where vllm-ascend reads the rejected tokens' slots too."""
    assert all(each.is_explained for each in proposals)
    assert all(each.is_plain != each.may_overread for each in proposals)
    assert any(each.may_overread for each in proposals)


@pytest.mark.parametrize(
    ("name", "style", "ids"),
    [
        ("minimax-m2", "minimax", ODD_IDS),
        pytest.param("kimi-k25", "mla-v2", None, marks=only("0.23", "0.35")),
        pytest.param("kimi-k25", "llama", None, marks=[survey] * (LINE != "0.18")),
        pytest.param("deepseek-v3", "mla-v3", (1, 3, 6), marks=[survey, only("0.23", "0.35")]),
        pytest.param("deepseek-v3", "llama", ODD_IDS, marks=survey),
        pytest.param("llama", "llama", None, marks=survey),
        pytest.param("hunyuan-dense", "angelslim", None, marks=survey),
        pytest.param("hunyuan-moe", "angelslim", None, marks=[survey] * (LINE != "0.35")),
    ],
)
def test_each_proposal_is_that_of_plain_torch(tmp_path, name, style, ids):
    proposals = drafted(tiny(name), drafts.draft(tmp_path, tiny(name), style, ids))
    assert_right(proposals)
    assert any(each.accepted and each.step == 2 for each in proposals)


@pytest.fixture
def headless(tmp_path):
    draft = drafts.draft(tmp_path, tiny("llama"))
    weights = load_file(tmp_path / "model.safetensors")
    kept = weights.keys() - {"lm_head.weight", "d2t", "t2d"}
    save_file({name: weights[name] for name in kept}, tmp_path / "model.safetensors")
    config = drafts.STYLES["llama"] | {"draft_vocab_size": VOCABULARY}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return draft


def targets_head():
    return {"lm_head.weight": load_file(tiny("llama").path / "model.safetensors")["lm_head.weight"]}


def test_a_draft_without_a_head_uses_the_targets_even_if_we_have_not_read_it(headless):
    assert_right(drafted(tiny("llama"), headless, "draft-reader", targets_head()))


@only("0.18", "0.23")
def test_without_its_patch_that_draft_proposes_noise(headless):
    proposals = drafted(tiny("llama"), headless, "ascend-draft-head", targets_head())
    assert {each.is_explained for each in proposals} == {False}


@only("0.23")
def test_without_its_patch_an_mla_draft_turns_by_the_wrong_positions(tmp_path):
    target = tiny("deepseek-v3")
    proposals = drafted(target, drafts.draft(tmp_path, target, "mla-v3"), "ascend-draft-rope")
    assert {each.is_explained for each in proposals if each.step == 1} == {False}


@only("0.18")
def test_without_its_patch_the_runner_ignores_the_drafts_ids(tmp_path):
    target = tiny("llama")
    draft = drafts.draft(tmp_path, target, ids=(1, 3, 6))
    by_default = drafts.Draft(draft.path, drafts.DEFAULT_IDS)
    assert_right(drafted(target, by_default, "ascend-aux-layers"))


@survey
@only("0.35")
def test_without_its_patch_hunyuans_shared_expert_does_not_load(tmp_path):
    target = tiny("hunyuan-moe")
    with pytest.raises(IsolatedError, match="no attribute 'gate_up_proj'"):
        drafted(target, drafts.draft(tmp_path, target, "angelslim"), "ascend-shared-experts")


@survey
@only("0.18", "0.23")
def test_an_unpadded_drafter_reads_no_rejected_token(tmp_path):
    target, unpadded = tiny("llama"), {"disable_padded_drafter_batch": True}
    proposals = drafted(target, drafts.draft(tmp_path, target), speculative=unpadded)
    assert all(each.is_plain for each in proposals)
    assert any(each.may_overread for each in proposals)


@survey
@only("0.23")
def test_a_chunk_of_a_prompt_ends_in_a_wrong_token_for_the_draft(tmp_path):
    target = tiny("llama")
    proposals = drafted(target, drafts.draft(tmp_path, target), max_num_batched_tokens=32)
    assert {PROMPT_LENGTHS[each.prompt] for each in proposals if not each.is_explained} == {40}
