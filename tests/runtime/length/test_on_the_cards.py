"""A varying draft length in `selftest`'s traffic, under full graphs on the simulated cards."""

import json
from dataclasses import replace
from functools import partial

import pytest

from tests.platforms.ascend.test_ascend_in_traffic import CARD as ASCEND
from tests.platforms.rocm.test_rocm_in_traffic import WITH_AITER
from tests.runtime.length.serving import AUTO, restless
from tests.support import traffic
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(LINE < "0.35", reason="its length is fixed")]
survey = pytest.mark.survey
CARDS = {"rocm": WITH_AITER, "ascend": ASCEND}
LENGTHS = (0, 1, 2, 3)
EAGLE3, TWO_RANKS = "eagle3 on dense in traffic, full graphs", "mtp on moe in traffic, DP=2"


def replays(*_):
    from tests.simulated.any_card.graphs import COUNTS

    return COUNTS.replays


def keep_each_step(folder, broken_from):
    """Let each rank want another length at every turn. Rank 1's controller may also fail."""
    from vllm_accel.runtime.length.controller import Controller
    from vllm_accel.runtime.length.ranks import Ranks
    from vllm_accel.runtime.length.scheduling import DraftLength

    attach, idle, serve, steps, cores = DraftLength.attach, Ranks._idle, Ranks._serve, [], []

    def keep(rank, drafted, decodes, skips=True, idle=False):
        # A data-parallel rank has its worker in another process.
        [count] = cores[0].model_executor.collective_rpc(replays) if cores else [replays()]
        steps.append([drafted, decodes, skips, idle, count])
        (folder / str(rank)).write_text(json.dumps(steps))
        if (rank, len(steps)) == (1, broken_from):
            Controller.choose = None

    def keep_batches(length):
        scheduler = length._scheduler
        update, rank = (
            scheduler._update_after_schedule,
            scheduler.parallel_config.data_parallel_rank,
        )

        def keep_a_batch(output):
            if requests := [scheduler.requests[name] for name in output.num_scheduled_tokens]:
                decodes = all(r.num_computed_tokens >= r.num_tokens - 1 for r in requests)
                keep(rank, output.num_spec_tokens_to_schedule, decodes, output.skip_drafts)
            update(output)

        scheduler._update_after_schedule, Controller.choose = keep_a_batch, restless(LENGTHS, rank)
        attach(length)

    def keep_a_dummy_batch(ranks, execute):
        keep(ranks._core.dp_rank, ranks._drafted, decodes=True, idle=True)
        return idle(ranks, execute)

    DraftLength.attach, Ranks._idle = keep_batches, keep_a_dummy_batch
    Ranks._serve = lambda ranks, loop: cores.append(ranks._core) or serve(ranks, loop)


def serve(card, case, folder, broken_from=None):
    """Check the tokens, and return each step as every rank saw it."""
    flags = *case.flags, "--dp-sync-interval=2", "--cudagraph-capture-sizes=16"
    case = replace(case, variables=case.variables | AUTO, flags=flags)
    served = CARDS[card].serve(case, partial(keep_each_step, folder, broken_from))
    result = traffic.serving.judge(case, served, traffic.root())
    assert result.result == "passed", result.detail
    names = "drafted", "decodes", "skips", "idle", "replays"
    ranks = [json.loads(file.read_text()) for file in sorted(folder.iterdir())]
    return [
        [dict(zip(names, rank, strict=True)) for rank in step] for step in zip(*ranks, strict=False)
    ]


def assert_in_graphs(steps, method, eager_draft=False):
    decodes = [n for n, step in enumerate(steps[:-1]) if all(rank["decodes"] for rank in step)]
    assert {steps[n][0]["drafted"] for n in decodes} == set(LENGTHS)
    for n in decodes:
        drafted = 0 if all(rank["skips"] for rank in steps[n]) else steps[n][0]["drafted"]
        # A draft's first pass has a graph of its own, and so have the later ones.
        of_the_draft = {"ngram": 0, "dflash": drafted > 0}.get(method, 1 + (drafted > 1))
        for before, after in zip(steps[n], steps[n + 1], strict=True):
            assert after["replays"] - before["replays"] >= 1 + of_the_draft * (not eager_draft), n


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "method",
    ["eagle3", *(pytest.param(name, marks=survey) for name in ("dflash", "draft_model", "ngram"))],
)
def test_no_step_leaves_the_graphs(card, method, tmp_path):
    steps = serve(card, replace(traffic.CASES[EAGLE3], method=method), tmp_path)
    # vllm-ascend cannot capture a draft model at any length.
    assert_in_graphs(steps, method, eager_draft=(card, method) == ("ascend", "draft_model"))


@pytest.mark.parametrize("card", [pytest.param("rocm", marks=survey), "ascend"])
def test_data_parallel_ranks_draft_alike_while_one_is_idle(card, tmp_path):
    """The head has experts too, so a rank that ran another number of passes would hang."""
    steps = serve(card, traffic.CASES[TWO_RANKS], tmp_path)
    assert all(first["drafted"] == second["drafted"] for first, second in steps)
    assert len({first["drafted"] for first, second in steps if first["idle"] != second["idle"]}) > 2
    assert_in_graphs(steps, "mtp")


@survey
def test_all_ranks_go_back_to_the_ceiling_when_one_controller_fails(tmp_path):
    steps = serve("rocm", traffic.CASES[TWO_RANKS], tmp_path, broken_from=10)
    assert {first["drafted"] for first, _ in steps[:10]} != {3}
    assert {rank["drafted"] for step in steps[14:] for rank in step} == {3}
