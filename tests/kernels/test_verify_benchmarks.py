"""The verify benchmarks, in Triton's interpreter. The timing one gets a pretend card."""

import json
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.isolated import isolated

pytestmark = pytest.mark.slow


def without_vllm(function, *args):
    return isolated(function, *args, env={"TRITON_INTERPRET": "1"}, fresh=True)


def count_loads():
    from benchmarks.verify import cases, traffic
    from benchmarks.verify.vllm_source import load_kernels
    from vllm_accel.kernels.interpreter import mend_interpreter
    from vllm_accel.kernels.verify.launch import Gpu

    mend_interpreter()
    card = Gpu("gfx942", 8)
    vllm = load_kernels(None, card)
    return {
        (case.model, name): counted.loaded / case.live_bytes
        for case in [
            cases.Case(model, 1, 200, 4) for model in ("qwen3-235b-tp8", "deepseek-v3-tp8")
        ]
        for name, counted in traffic.measure(case, card, vllm).items()
    }


def test_we_load_the_cache_once_and_vllm_loads_it_repeatedly():
    ratios = without_vllm(count_loads)
    assert 1 <= ratios["qwen3-235b-tp8", "ours"] <= 1.05
    assert 1 <= ratios["deepseek-v3-tp8", "ours"] <= 1.05
    # These follow from the peers' grids, and so check the counter: once a head, and once a token.
    assert ratios["qwen3-235b-tp8", "ROCM_ATTN"] == 8
    assert ratios["deepseek-v3-tp8", "TRITON_MLA"] == pytest.approx(4, abs=0.05)


def install_a_pretend_card():
    """Its graphs record Triton's launches, and its clock gains a millisecond with each."""
    from triton.runtime.interpreter import GridExecutor

    from benchmarks.verify import speed
    from vllm_accel.kernels.interpreter import mend_interpreter
    from vllm_accel.kernels.verify import stopwatch

    mend_interpreter()
    launch, clock = GridExecutor.__call__, [0]

    class Graph(list):
        def replay(self):
            for args, kwargs in self:
                launch(*args, **kwargs)
                clock[0] += 1

    @contextmanager
    def capture(graph):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GridExecutor, "__call__", lambda *a, **k: graph.append((a, k)))
            yield

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock[0]

        def elapsed_time(self, end):
            return end.time - self.time or 0.001

    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.Event = Graph, capture, Event
    torch.cuda.synchronize = lambda: None
    speed.find_gpu = lambda: (torch.device("cpu"), "pretend")
    stopwatch._SWEEP_BYTES, stopwatch._FEWEST_REPLAYS, stopwatch._MOST_REPLAYS = 1024, 1, 1


def time_small_cases(folder, vllm_folder):
    from benchmarks.verify import cases, contenders, speed
    from vllm_accel.kernels.verify.problems import Shape

    install_a_pretend_card()
    cases.MODELS.clear()
    cases.MODELS["dense"] = Shape(heads=2, kv_heads=1, size=64, window=8, sinks=True)
    cases.MODELS["mla"] = Shape(heads=2, kv_heads=1, size=512, rope=64)
    folded = contenders.Contest._folded_mla
    contenders.Contest._folded_mla = lambda self: contenders.Launch(
        lambda: None, folded(self).out, []
    )
    grid = ["--batch", "1", "--context", "20", "131072", "--tokens", "4", "--max-cache-gb", "0.01"]
    return speed.main(["--out", str(folder), "--vllm", str(vllm_folder), *grid])


def test_the_timing_benchmark_checks_times_and_reports_every_kernel(tmp_path):
    assert without_vllm(time_small_cases, tmp_path, Path(find_spec("vllm").origin).parent) == 0
    dense, mla = json.loads((tmp_path / "speed.json").read_text())["results"]
    launches = {name: round(seconds * 1000) for name, seconds in dense["seconds"].items()}
    assert launches == {"ours": 1, "TRITON_ATTN unsplit": 1, "TRITON_ATTN split": 2, "ROCM_ATTN": 1}
    assert list(mla["seconds"]) == ["ours", "TRITON_MLA"]
    text = (tmp_path / "speed.md").read_text()
    assert "against ROCM_ATTN's kernel, geometric mean | 1 | 1.00 | >= 16 | MISSED |" in text
    assert "2 of 4 cases were over 0.01 GB." in text
    assert "Not timed: MLA folded" in text  # It was made to write nothing.
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_follows_the_targets_definitions():
    def rows():
        from benchmarks.verify.cases import Case
        from benchmarks.verify.report import Result, summary

        large, small = ("llama-3.1-8b-tp1", 8, 8192), ("llama-3.1-8b-tp1", 1, 1024)
        results = [
            Result(Case(*large, 1), {"ours": 1.0, "TRITON_ATTN split": 0.1}),
            Result(Case(*large, 4), {"ours": 1.1, "TRITON_ATTN split": 2.2, "ROCM_ATTN": 8.8}),
            Result(Case(*small, 4), {"ours": 1.0, "TRITON_ATTN split": 0.5, "ROCM_ATTN": 2.0}),
            Result(Case("deepseek-v3-tp8", 1, 1024, 4), {"ours": 1.0, "TRITON_MLA": 2.0}),
        ]
        lines = summary(results, copy_bandwidth=2**28)
        return [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines[2:]]

    assert isolated(rows) == [
        ["2", "4.00", ">= 16", "MISSED"],
        ["2", "1.00", ">= 1.5", "MISSED"],
        ["2", "0.50", ">= 0.95", "MISSED"],
        ["1", "0.91", ">= 0.9", "met"],
        ["1", "0.91", ">= 0.8", "met"],
        ["1", "2.00", ">= 1.5", "met"],
        ["1", "2.00", ">= 0.95", "met"],
        ["0", "", ">= 0.6", "not measured"],
        ["0", "", "", "not measured"],
    ]


def test_the_engine_benchmark_times_each_load_that_fits(monkeypatch, capsys):
    from benchmarks.engine import steps
    from tests.tools.tune.test_tune import forked

    monkeypatch.setattr(steps.processes, "call", forked)
    loads = ["--batch", "1", "48", "--context", "32", f"--kv-cache-memory-bytes={16 << 20}"]
    assert steps.main(["--shrink", *loads]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| HOST")]
    assert rows == [
        "| HOST_ATTN | 0 | 1000.00 (1.00x) | does not fit |",
        "| HOST_ATTN | 3 | 1100.00 (1.00x) | does not fit |",
    ]
