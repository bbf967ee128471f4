"""Times the verify kernels against vLLM's on this machine's GPU: AMD, or NVIDIA as a proxy.

    python -m benchmarks.verify.speed --out results

Writes speed.json, speed.md and speed.png there. Exits with 1 if our kernel was wrong or failed.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
import triton

from benchmarks.verify.cases import MODELS, Case
from benchmarks.verify.contenders import OURS, Contest, Launch
from benchmarks.verify.report import Result, plot, summary
from benchmarks.verify.vllm_source import SourceError, load_kernels
from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import TOLERANCE, relative_error
from vllm_accel.kernels.verify.stopwatch import Stopwatch
from vllm_accel.tools.files import write_atomically

FORMAT_VERSION = 1


def find_gpu() -> tuple[torch.device, str] | None:
    if not torch.cuda.is_available() or triton.knobs.runtime.interpret:
        return None
    return torch.device("cuda"), torch.cuda.get_device_name()


def measure(case: Case, device: torch.device, vllm: SimpleNamespace, watch: Stopwatch) -> Result:
    problem = case.problem(device)
    expected, _ = problem.reference()
    contenders = Contest(case, problem, Gpu.from_device(device), vllm).contenders()
    result = Result(case)

    def time(prepare: Callable[[], Launch]) -> float:
        launch = prepare()
        replay = watch.capture(launch.run)
        launch.out.fill_(torch.nan)  # What is checked must come from the replays that were timed.
        seconds = watch.seconds(replay)
        if (error := relative_error(launch.out, expected)) > TOLERANCE[case.shape.dtype]:
            raise ValueError(f"it differs from torch by {error:.2g}")
        return seconds

    for name in [*contenders, OURS]:  # Ours runs again last, which shows the noise and any drift.
        try:
            seconds = time(contenders[name])
        except (ValueError, triton.TritonError, torch.OutOfMemoryError) as fault:
            result.faults[name] = repr(fault)
            continue
        first = result.seconds.setdefault(name, seconds)
        if name == OURS:
            result.spread = max(first, seconds) / min(first, seconds)
    if OURS in result.faults:
        result.seconds.pop(OURS, None)
        result.spread = None
    return result


def copy_bandwidth(watch: Stopwatch) -> float:
    """Measure the bytes read and written in a second by a large copy."""
    target = torch.empty_like(watch.sweep)
    return 2 * target.nbytes / watch.seconds(lambda: target.copy_(watch.sweep))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--vllm", type=Path, help="a vllm folder (default: the installed one)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", nargs="+", type=_positive, default=[1, 8, 32, 128])
    parser.add_argument("--context", nargs="+", type=_positive, default=[1024, 8192, 32768, 131072])
    parser.add_argument("--tokens", nargs="+", type=_positive, default=[1, 2, 4, 8])
    parser.add_argument("--max-cache-gb", type=float, default=8, help="larger cases are left out")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    grid = [Case(*values) for values in product(args.models, args.batch, args.context, args.tokens)]
    cases = [case for case in grid if case.cache_bytes <= args.max_cache_gb * 1e9]
    if max(args.tokens) > min(args.context):
        parser.error("--context includes the query, so it cannot be less than --tokens")
    if not cases:
        parser.error("every case is larger than --max-cache-gb")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install matplotlib")
    if (gpu := find_gpu()) is None:
        parser.error(
            "this needs a GPU, and TRITON_INTERPRET unset; benchmarks.verify.traffic does not"
        )
    device, name = gpu
    try:
        vllm = load_kernels(args.vllm, Gpu.from_device(device))
    except SourceError as error:
        parser.error(str(error))

    args.out.mkdir(parents=True, exist_ok=True)
    watch = Stopwatch(device)
    bandwidth = copy_bandwidth(watch)
    title = (
        f"{name}{'' if torch.version.hip else ' (a proxy for AMD)'}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, copy {bandwidth / 1e9:.0f} GB/s"
    )
    results: list[Result] = []
    for case in cases:
        results.append(result := measure(case, device, vllm, watch))
        times = [f"{name} {seconds * 1e6:.1f} us" for name, seconds in result.seconds.items()]
        print(f"{len(results)}/{len(cases)} {case}:", ", ".join(times), file=sys.stderr)
        # After every case, because a fault on the card ends the process.
        record = {"version": FORMAT_VERSION, "machine": title, "copy_bandwidth": bandwidth}
        write_atomically(
            args.out / "speed.json", json.dumps(record | {"results": list(map(asdict, results))})
        )

    lines = [title, "", *summary(results, bandwidth), ""]
    lines.append(
        f"{len(grid) - len(cases)} of {len(grid)} cases were over {args.max_cache_gb:g} GB."
    )
    lines += [
        f"- Not timed: {name} on {result.case}: {fault}"
        for result in results
        for name, fault in result.faults.items()
    ]
    print(text := "\n".join(lines))
    write_atomically(args.out / "speed.md", text + "\n")
    plot(results, title, args.out / "speed.png")
    return int(any(OURS in result.faults for result in results))


if __name__ == "__main__":
    sys.exit(main())
