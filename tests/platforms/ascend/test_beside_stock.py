"""Whatever starts under stock vLLM and vllm-ascend starts with us, and comes to the same."""

import pytest

from tests.platforms.ascend import models
from tests.platforms.ascend.serving import FULL_GRAPHS
from tests.platforms.ascend.starting import allocating, answering
from tests.simulated.ascend import on_card
from tests.support import drafts
from tests.support.isolated import IsolatedError
from tests.support.line import LINE
from tests.support.targets import CONFIGS, MLA, tiny

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

OURS = "vllm_accel.platforms.ascend.platform.AscendPlatform"
EVERY_LINE, OLDER, NEWER = ("0.18", "0.23", "0.35"), ("0.18", "0.23"), ("0.23", "0.35")
NGRAM = {"method": "ngram", "prompt_lookup_max": 3, "num_speculative_tokens": 3}
# Otherwise vllm-ascend sets the block size to 128.
OWN_BLOCKS = {
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
    "max_num_batched_tokens": 128,
}


def case(label, target, draft=None, on=EVERY_LINE, in_ci=(), as_transformers=EVERY_LINE, **args):
    """`on` are the lines on which stock starts it."""
    marks = [pytest.mark.skipif(LINE not in on, reason="Stock does not start it on this line.")]
    marks += [pytest.mark.survey] * (LINE not in in_ci)
    return pytest.param((target, draft, args, LINE in as_transformers), id=label, marks=marks)


SERVED = [
    case("dense", "llama"),
    case("dense, a draft", "llama", "llama"),
    case("dense, n-grams", "llama", NGRAM, on=OLDER),
    case("float16", "llama", "llama", dtype="float16", as_transformers=()),
    case("bfloat16", "deepseek-v3", "llama", dtype="bfloat16", as_transformers=()),
    case("MoE", "minimax-m2"),
    case("MLA", "deepseek-v3"),
    case("MLA, an MLA draft", "deepseek-v3", "mla-v3", on=NEWER),
    case("hybrid", "lfm2", on=["0.35"]),
    case("blocks of 16, corrected", "llama", "llama", block_size=16),
    case("blocks of 64", "llama", "llama", on=["0.18"], block_size=64, **OWN_BLOCKS),
    case("blocks of 256", "llama", on=["0.18", "0.35"], block_size=256, **OWN_BLOCKS),
]
ALLOCATED = [
    case("hybrid", "qwen3-next", in_ci=OLDER),
    case("hybrid, a draft", "qwen3-next", "llama", on=["0.35"]),
    case("sparse MLA", "deepseek-v32"),
    case("sparse MLA, a draft", "deepseek-v32", "llama", on=["0.35"]),
    case("sparse MLA, an MLA draft", "deepseek-v32", "mla-v3", on=["0.35"]),
    case("own backends, DeepSeek-V4", "deepseek-v4", on=NEWER),
    case("own backends, MiniMax-M3", "minimax-m3", on=["0.35"]),
    case("own backends, a draft", "minimax-m3", "llama", on=["0.35"], in_ci=["0.35"]),
    case("an int8 cache", "llama-c8"),
    case("an int8 cache, a draft", "llama-c8", "llama"),
    case("an fp8 cache", "llama", "llama", on=OLDER, kv_cache_dtype="fp8"),
    case("an fp8 cache, MLA", "deepseek-v3", on=OLDER, kv_cache_dtype="fp8"),
]


def started_alike(start, folder, name, draft, args):
    target = models.target(name)
    if isinstance(draft, str):
        fitted_to = target if name in CONFIGS else tiny("llama")
        draft = drafts.draft(folder, fitted_to, draft).speculative_config()
    theirs, ours = (on_card(start, target, draft, stock=each, **args) for each in (True, False))
    assert (theirs.platform, ours.platform) == ("vllm_ascend.platform.NPUPlatform", OURS)
    assert ours.groups == theirs.groups
    assert ours.layers == theirs.layers
    assert all(tensors for _, tensors in ours.layers.values())
    return ours, theirs


@pytest.mark.parametrize("deployment", SERVED)
def test_the_same_cache_backends_and_tokens(tmp_path, deployment):
    name, draft, args, as_transformers = deployment
    ours, theirs = started_alike(answering, tmp_path, name, draft, args)
    assert ours.answers == theirs.answers
    if as_transformers:
        assert ours.answers == models.target(name).answers


@pytest.mark.parametrize("deployment", ALLOCATED)
def test_the_same_cache_and_backends_where_the_card_lacks_the_operators(tmp_path, deployment):
    started_alike(allocating, tmp_path, *deployment[:3])


def answers(folder, name, style=None, stock=False, draft_config=None, **args):
    draft = style and drafts.draft(
        folder, tiny(name if name in CONFIGS else "llama"), style, **draft_config or {}
    )
    config = draft and draft.speculative_config()
    return on_card(answering, models.target(name), config, stock=stock, **args).answers


STOCK = [False, pytest.param(True, marks=pytest.mark.survey)]
OTHER_YARN = {"rope_scaling": MLA["rope_scaling"] | {"factor": 32.0}, "rope_theta": 100.0}
newer = pytest.mark.skipif(LINE not in NEWER, reason="0.18 is refused.")


@newer
@pytest.mark.parametrize("stock", STOCK)
def test_a_window_is_as_wide_as_in_transformers_which_stocks_is_not(tmp_path, stock):
    served = answers(tmp_path, "windows", "llama", stock, **FULL_GRAPHS)
    assert (served == models.target("windows").answers) != stock


@newer
@pytest.mark.parametrize("stock", STOCK)
def test_an_mla_target_keeps_its_rotary_table_which_in_stock_it_loses(tmp_path, stock):
    served = answers(tmp_path, "deepseek-v3", "mla-v3", stock, OTHER_YARN)
    assert (served == tiny("deepseek-v3").answers) != stock


@pytest.mark.survey
@pytest.mark.parametrize(
    "deployment",
    [
        case("windows", "windows", "llama", on=["0.18"]),
        case("blocks of 256", "llama", on=["0.23"], block_size=256, **OWN_BLOCKS),
    ],
)
def test_what_stock_answers_wrongly_is_refused(tmp_path, deployment):
    name, draft, args, _ = deployment
    assert answers(tmp_path, name, draft, stock=True, **args) != models.target(name).answers
    with pytest.raises(IsolatedError, match="gives wrong output"):
        answers(tmp_path, name, draft, **args)
