"""Graphs, two ranks and async scheduling together, under real traffic on the simulated card."""

from dataclasses import replace

import pytest
import wrapt

from tests.platforms.rocm.deployments import AITER, cases
from tests.runtime.length.serving import AUTO, restless
from tests.simulated.rocm_card.engine import FORKED_RANKS, on_card
from tests.support import traffic
from tests.support.isolated import IsolatedError
from tests.support.line import LINE
from tests.support.traffic import CASES
from vllm_accel.runtime.length.controller import Controller

pytestmark = [pytest.mark.slow, pytest.mark.every_line]

# The card has no compiler, and so its piecewise graphs are the breakable ones, from 0.35.
FLAGS = ("-cc.mode=0", "--disable-custom-all-reduce")
ENV = FORKED_RANKS | {"VLLM_USE_BREAKABLE_CUDAGRAPH": str(int(LINE >= "0.35"))}
# AITER's stand-ins are quick, but take 16 bits. Triton's interpreter is slow, and takes float32.
WITH_AITER = traffic.Card(on_card, (*FLAGS, "--dtype=float16"), ENV | AITER, rounded_steps=2)
WITH_AITER.counts_graphs = LINE != "0.23"  # Its model runner V2 reports none.
WITH_TRITON = traffic.Card(on_card, (*FLAGS, "--dtype=float32"), ENV)

EAGLE3 = CASES["eagle3 on dense in traffic, full graphs"]
IN_CI = {EAGLE3.name: ["0.35"], "eagle3 on moe in traffic, DP=2": ["0.23"]}
OURS = dict.fromkeys(
    ["VLLM_ACCEL_ATTENTION_BACKEND", "VLLM_ACCEL_DRAFT_ATTENTION_BACKEND"], "ACCEL_VERIFY"
)


def case(name, *values, in_ci=False):
    return cases(name, *values, lines=["0.35"], in_ci=["0.35"] * in_ci)


def on_its_lines(name):
    """0.18 has no DFlash."""
    older = [] if "piecewise" in name else ["0.23"] if "dflash" in name else ["0.23", "0.18"]
    return cases(name, name, lines=["0.35", *older], in_ci=IN_CI.get(name, ()))


@pytest.mark.parametrize("name", [each for name in CASES for each in on_its_lines(name)])
def test_tokens_are_transformers_and_acceptance_is_the_eager_runs(name):
    WITH_AITER.assert_serves_rightly(CASES[name])


@pytest.mark.parametrize("name", [each for name in CASES for each in case(name, name)])
def test_so_they_are_where_every_proposal_is_the_drafts(name):
    WITH_AITER.assert_serves_rightly(traffic.without_lookup(CASES[name]))


@pytest.mark.parametrize("variables", [*case("Triton's", {}), *case("ours", OURS)])
def test_so_they_are_on_the_backends_that_need_no_aiter(variables):
    WITH_TRITON.assert_serves_rightly(replace(EAGLE3, variables=EAGLE3.variables | variables))


def change_length_often():
    Controller.choose = restless((0, 1, 2, 3))


@pytest.mark.parametrize(
    "name", [*case("one card", EAGLE3.name), *case("DP=2", "mtp on moe in traffic, DP=2")]
)
def test_so_they_are_at_a_draft_length_that_varies(name):
    varying = replace(CASES[name], variables=CASES[name].variables | AUTO)
    assert WITH_AITER.assert_serves_rightly(varying, change_length_often).plan.features.lengths


def after_build(module, backend, change):
    """Let `change` see each attention metadata of that backend, and what it was built from."""

    def build(method, _, args, kwargs):
        metadata = method(*args, **kwargs)
        change(metadata, kwargs.get("common_attn_metadata") or args[1])
        return metadata

    _, _, backend = wrapt.resolve_path(f"vllm.v1.attention.backends.{module}", backend)
    wrapt.wrap_function_wrapper(backend.get_builder_cls(), "build", build)
    return backend


def stale_pointer():
    """The draft's lengths are at a new address in each step."""

    def move(metadata, _):
        metadata.seq_lens = metadata.seq_lens.clone()

    after_build("rocm_aiter_unified_attn", "RocmAiterUnifiedAttentionBackend", move)


def frozen_length():
    """The target attends no further than a length that the host passes by value."""

    def measure(metadata, common):
        metadata.longest = int(common.seq_lens.max())

    def forward(method, _, args, kwargs):
        if metadata := next((each for each in args if hasattr(each, "longest")), None):
            metadata.seq_lens = metadata.seq_lens.clamp(max=metadata.longest)
        return method(*args, **kwargs)

    backend = after_build("rocm_aiter_fa", "AiterFlashAttentionBackend", measure)
    wrapt.wrap_function_wrapper(backend.get_impl_cls(), "forward", forward)


def early_read():
    """The host takes a step's tokens as soon as their copy has been started."""

    def init(method, output, args, kwargs):
        method(*args, **kwargs)
        output.sampled_token_ids = output.sampled_token_ids.copy()

    wrapt.wrap_function_wrapper("vllm.v1.worker.gpu.async_utils", "AsyncOutput.__init__", init)


@pytest.mark.parametrize(
    ("plant", "sign"),
    [
        *case("stale pointer", stale_pointer, "acceptance differs", in_ci=True),
        *case("frozen length", frozen_length, "tokens are not plain decoding's"),
    ],
)
def test_selftest_fails_a_planted_fault(plant, sign):
    plain = traffic.without_lookup(EAGLE3)
    print(result := WITH_AITER.judge(plain, WITH_AITER.serve(plain, plant)))
    assert result.result == "failed"
    assert sign in result.detail.partition(";")[0]


@pytest.mark.parametrize("plant", case("early read", early_read))
def test_a_planted_early_read_gives_poison_that_a_preempted_request_dies_of(plant, capsys):
    with pytest.raises(IsolatedError, match="EngineDeadError"):
        WITH_AITER.serve(EAGLE3, plant)
    assert "IndexError: index out of range" in capsys.readouterr().out
