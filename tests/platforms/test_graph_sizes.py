"""The largest decode batch has a graph on both vendors, as upstream's own dispatcher sees it."""

from pathlib import Path
from tempfile import TemporaryDirectory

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
    "capped": case(12, 0, max_cudagraph_capture_size=12),
    "chosen well": case(12, 2, cudagraph_capture_sizes=[3, 36]),
    "past the ceiling": case(256, 3),
}


def most_requests_with_a_graph(config, length):
    compilation = config.compilation_config
    if LINE >= "0.35":
        return max(compilation.decode_cudagraph_capture_request_sizes)
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    compilation.adjust_cudagraph_sizes_for_spec_decode(length, 1)
    dispatcher = CudagraphDispatcher(config)
    dispatcher.initialize_cudagraph_keys(compilation.cudagraph_mode, length)
    counts = range(1, config.scheduler_config.max_num_seqs + 1)
    modes = {n: dispatcher.dispatch(n * length, uniform_decode=True)[0].name for n in counts}
    return max(n for n in counts if modes[n] == "FULL")


def examine():
    cases.inspect_models_in_process()
    found = {}
    with TemporaryDirectory() as folder:
        for name, each in CASES.items():
            with cases.as_a_new_process(each.env), cases.recording(log := []):
                config = cases.engine_config(each, Path(folder))
            warnings = [line for line in log if line.startswith("WARNING")]
            found[name] = most_requests_with_a_graph(config, each.tokens + 1), warnings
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
    assert f"steps of more than {covered} requests run without a full graph" in warning


@pytest.mark.parametrize("vendor", MACHINES)
def test_nothing_is_said_of_good_sizes_or_of_upstreams_ceiling(vendor):
    assert outcomes(vendor)["chosen well"] == (12, [])
    assert outcomes(vendor)["past the ceiling"][1] == []
