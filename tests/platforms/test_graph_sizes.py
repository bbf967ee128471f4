"""The largest decode batch has a graph on both vendors, as upstream's own dispatcher sees it."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import Mock, patch

import pytest

from tests.simulated import cases
from tests.simulated.ascend import on_ascend
from tests.simulated.cases import Case
from tests.simulated.machine import once
from tests.simulated.rocm import on_rocm
from tests.support.line import LINE

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
MACHINES = {"ascend": on_ascend, "rocm": on_rocm}


def case(requests, tokens, env=None, **compilation):
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", **compilation}
    args = {"max_num_seqs": requests, "compilation_config": graphs}
    return Case(draft="dense" if tokens else None, tokens=tokens, args=args, env=env or {})


OFF_THE_GRID = {(n, k): case(n, k) for n in (3, 12, 20, 27) for k in (0, 1, 2, 4)}
CASES = OFF_THE_GRID | {
    "reported": case(12, 0, {"VLLM_ACCEL_MODE": "report"}),
    "chosen": case(12, 2, cudagraph_capture_sizes=[3, 16, 32]),
    "capped": case(12, 0, max_cudagraph_capture_size=10),
    "chosen well": case(12, 2, cudagraph_capture_sizes=[3, 36]),
}
PAST_THE_CEILING = {
    "two tokens": case(264, 1),
    "three tokens": case(201, 2),
    "piecewise": case(201, 2, cudagraph_mode="PIECEWISE"),
}
CASES |= PAST_THE_CEILING
for most in (256, 300) if LINE >= "0.35" else ():
    table = {"num_speculative_tokens_per_batch_size": [[1, 64, 3], [65, most, 1]]}
    CASES["table", most] = replace(case(most, 3), speculative=table)


def most_requests_with_a_graph(config, length):
    compilation = config.compilation_config
    mode, counts = compilation.cudagraph_mode, range(1, config.scheduler_config.max_num_seqs + 1)
    if LINE >= "0.35":
        from vllm.v1.worker.gpu import cudagraph_utils

        lengths = config.get_decode_cudagraph_query_lens(length)
        with patch.multiple(cudagraph_utils, get_pp_group=Mock(), current_platform=Mock()):
            manager = cudagraph_utils.CudaGraphManager(config, "cpu", mode, lengths)
        manager._graphs_captured = True
        steps = {n: min((most, q) for q, most in lengths.items() if most >= n)[1] for n in counts}
        modes = [manager.dispatch(n, n * q, q, 0).cg_mode for n, q in steps.items()]
    else:
        from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

        if mode.has_full_cudagraphs():
            compilation.adjust_cudagraph_sizes_for_spec_decode(length, 1)
        dispatcher = CudagraphDispatcher(config)
        dispatcher.initialize_cudagraph_keys(mode, length)
        modes = [dispatcher.dispatch(n * length, uniform_decode=True)[0] for n in counts]
    return len(list(takewhile(lambda each: each == mode.decode_mode(), modes)))


def examine():
    def started(each):
        with cases.as_a_new_process(each.env), cases.recording(log := []):
            config = cases.engine_config(each, Path(folder))
        said = [x for x in "\n".join(log).splitlines() if "outside the graphs" in x]
        return most_requests_with_a_graph(config, each.tokens + 1), said

    cases.inspect_models_in_process()
    with TemporaryDirectory() as folder:
        found = {name: started(each) for name, each in CASES.items()}
        for name, each in PAST_THE_CEILING.items():
            advice = re.search(r'set "(\w+)" in --compilation-config to (\d*)', found[name][1][0])
            size = each.args["max_num_seqs"] * int(advice[2] or 1)
            compilation = each.args["compilation_config"] | {advice[1]: size}
            advised = replace(each, args=each.args | {"compilation_config": compilation})
            found[name, "as advised"] = started(advised)
    return found


@once
def outcomes(vendor):
    return MACHINES[vendor](examine)


@pytest.mark.parametrize("vendor", MACHINES)
def test_the_largest_batch_is_captured(vendor):
    found = {name: outcomes(vendor)[name] for name in OFF_THE_GRID}
    assert found == {(n, k): (n, []) for n, k in OFF_THE_GRID}


@pytest.mark.parametrize("vendor", MACHINES)
def test_upstream_alone_misses_it_before_0_35(vendor):
    assert outcomes(vendor)["reported"][0] == (12 if LINE >= "0.35" else 8)


@pytest.mark.parametrize("vendor", MACHINES)
@pytest.mark.parametrize("name", ["chosen", "capped"])
def test_the_users_sizes_are_kept_with_a_warning(vendor, name):
    covered, [warning] = outcomes(vendor)[name]
    assert covered < 12
    assert warning.startswith(
        f"WARNING: Decode steps of {covered + 1} requests or more run outside"
    )


@pytest.mark.parametrize("vendor", MACHINES)
def test_nothing_is_said_of_good_sizes(vendor):
    assert outcomes(vendor)["chosen well"] == (12, [])


@pytest.mark.parametrize("vendor", MACHINES)
@pytest.mark.parametrize("name", PAST_THE_CEILING)
def test_the_plan_names_where_the_default_graphs_end_and_its_advice_works(vendor, name):
    covered, [note] = outcomes(vendor)[name]
    assert re.match(rf" +Note: +Decode steps of {covered + 1} requests or more run outside", note)
    assert outcomes(vendor)[name, "as advised"] == (CASES[name].args["max_num_seqs"], [])


@pytest.mark.skipif(LINE < "0.35", reason="the draft length is fixed")
@pytest.mark.parametrize("vendor", MACHINES)
def test_each_batch_is_judged_by_the_draft_length_that_a_table_gives_it(vendor):
    assert outcomes(vendor)["table", 256] == (256, [])
    covered, [note] = outcomes(vendor)["table", 300]
    assert (covered, "steps of 257 requests" in note) == (256, True)


AUTO = {"default": case(256, 5), "chosen": case(12, 3, cudagraph_capture_sizes=[4, 16, 48])}


def graphs_under_auto():
    """For each case: the largest batch with a graph by query length, and every graph's tokens."""
    from vllm.v1.worker.gpu import cudagraph_utils

    cases.inspect_models_in_process()
    found = {}
    for name, each in AUTO.items():
        with TemporaryDirectory() as folder, cases.as_a_new_process({}), cases.recording(log := []):
            config = cases.engine_config(each, Path(folder))
            config.__post_init__()  # as the engine's process does
        mode = config.compilation_config.cudagraph_mode
        lengths = config.get_decode_cudagraph_query_lens(each.tokens + 1)
        with patch.multiple(cudagraph_utils, get_pp_group=Mock(), current_platform=Mock()):
            manager = cudagraph_utils.CudaGraphManager(config, "cpu", mode, lengths)
        [graphs] = manager._capture_descs.values()
        assert "outside the graphs" not in "".join(log)
        covered = {graph.uniform_token_count: graph.num_reqs for graph in reversed(graphs)}
        found[name] = covered, [graph.num_tokens for graph in graphs]
    return found


@pytest.mark.skipif(LINE < "0.35", reason="the draft length is fixed")
@pytest.mark.parametrize("vendor", MACHINES)
def test_auto_has_graphs_for_each_length_and_none_larger_than_the_ceilings(vendor):
    found = MACHINES[vendor](graphs_under_auto, env={"VLLM_ACCEL_DRAFT_LENGTH": "auto"})
    covered, tokens = found["default"]
    assert covered == {1: 256, 2: 256, 3: 170, 4: 128, 6: 85}
    assert (max(tokens), len(tokens) < 170) == (512, True)
    covered, tokens = found["chosen"]
    assert covered == dict.fromkeys((1, 2, 3, 4), 12)
    assert (max(tokens), len(tokens)) == (48, 3 * 4)
