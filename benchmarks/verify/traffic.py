"""Counts the cache bytes that each verify kernel loads, and its programs. Needs no card.

    TRITON_INTERPRET=1 python -m benchmarks.verify.traffic

The kernels run in Triton's interpreter, set up as for an MI300X. These are counts and not times: a
card's own caches absorb some of the repeated loads.
"""

import argparse
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.verify.cases import MODELS, Case
from benchmarks.verify.contenders import Contest, Launch
from benchmarks.verify.vllm_source import SourceError, load_kernels
from vllm_accel.kernels.interpreter import interpreting, mend_interpreter
from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import TOLERANCE, relative_error

MI300X = Gpu("gfx942", 304)


@dataclass
class Traffic:
    loaded: int = 0  # bytes; an address that one load names several times counts once
    named: int = 0  # bytes, with those repeats
    programs: int = 0
    readers: set[int] = field(default_factory=set)  # the programs that loaded from the cache


def count(launch: Launch) -> Traffic:
    traffic = Traffic()
    spans = [(part.data_ptr(), part.data_ptr() + part.nbytes) for part in launch.cache]
    element_size = launch.cache[0].element_size()
    load, start_program = InterpreterBuilder.create_masked_load, InterpreterBuilder.set_grid_idx

    def counted_load(builder: Any, pointers: Any, mask: Any, *rest: Any) -> Any:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size and any(low <= addresses[0] < high for low, high in spans):
            traffic.loaded += np.unique(addresses).size * element_size
            traffic.named += addresses.size * element_size
            traffic.readers.add(traffic.programs)
        return load(builder, pointers, mask, *rest)

    def counted_program(builder: Any, *index: int) -> None:
        traffic.programs += 1
        start_program(builder, *index)

    with patch.multiple(
        InterpreterBuilder, create_masked_load=counted_load, set_grid_idx=counted_program
    ):
        launch.run()
    return traffic


def measure(case: Case, card: Gpu, vllm: SimpleNamespace) -> dict[str, Traffic]:
    """Each contender's traffic. A wrong result raises, since its count would mean nothing."""
    problem = case.problem(torch.device("cpu"))
    expected, _ = problem.reference()
    found = {}
    for name, prepare in Contest(case, problem, card, vllm).contenders().items():
        launch = prepare()
        found[name] = count(launch)
        if (error := relative_error(launch.out, expected)) > TOLERANCE[case.shape.dtype]:
            raise RuntimeError(f"{name} differs from torch by {error:.2g} on {case}.")
    return found


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=4, help="query tokens of a request")
    parser.add_argument("--vllm", type=Path, help="a vllm folder (default: the installed one)")
    args = parser.parse_args(argv)
    if not interpreting():
        parser.error("set TRITON_INTERPRET=1: the loads are counted in Triton's interpreter")
    if args.batch < 1 or not 1 <= args.tokens <= args.context:
        parser.error("--batch must be 1 or more, and --tokens from 1 to --context")
    try:
        vllm = load_kernels(args.vllm, MI300X)
    except SourceError as error:
        parser.error(str(error))
    mend_interpreter()

    print("| Shape | Kernel | Loaded / live | With repeats | Programs | That read the cache |")
    print("|---|---|--:|--:|--:|--:|")
    for model in args.models:
        case = Case(model, args.batch, args.context, args.tokens)
        for name, traffic in measure(case, MI300X, vllm).items():
            print(
                f"| {model} | {name} | {traffic.loaded / case.live_bytes:.2f} "
                f"| {traffic.named / case.live_bytes:.2f} "
                f"| {traffic.programs} | {len(traffic.readers)} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
