"""Compiles the launches that our launcher really makes, for a card that is not there."""

import math
import re
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.line import LINE
from vllm_accel.kernels.verify.launch import Gpu
from vllm_accel.kernels.verify.problems import random_problem


@dataclass(frozen=True)
class Report:
    """What the compiler says of one kernel."""

    assembly: str
    lds: int

    def figure(self, name):
        return int(re.search(rf"\.{name}:\s+(\d+)", self.assembly)[1])

    def multiplications(self):
        """Those of one warp's matrix instructions, all of which are in the loop over the keys."""

        def count(instruction):
            shapes = re.findall(rf"\b{instruction}(\d+)[xn](\d+)[xk](\d+)", self.assembly)
            return sum(math.prod(map(int, each)) for each in shapes)

        by_four_warps = count(r"wgmma\.mma_async\.sync\.aligned\.m")
        return count(r"(?:v_[mw][fm]ma_f32_|mma\.sync\.aligned\.m)") + by_four_warps / 4

    def spills(self):
        to_memory = self.figure("vgpr_spill_count") + self.figure("private_segment_fixed_size")
        # Older compilers park a few scalars in spare vector lanes under a window with sinks.
        return to_memory + (self.figure("sgpr_spill_count") if LINE >= "0.35" else 0)


class AbsentCard:
    """The part of a Triton driver that compiling asks for."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        if self.arch.startswith("sm"):
            return GPUTarget("cuda", int(self.arch[2:]), 32)
        return GPUTarget("hip", self.arch, 64 if self.arch.startswith("gfx9") else 32)


@contextmanager
def compiling_for(arch):
    """Gives a report for each kernel that is launched meanwhile, by name."""
    triton.runtime.driver.set_active(AbsentCard(arch))
    run, reports = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        assembly = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
        reports[compiled.name] = Report(assembly, compiled.metadata.shared)

    with patch.object(triton.JITFunction, "run", compile_only):
        yield reports


def compile_launches(card: Gpu, shape, lengths):
    problem = random_problem(shape, lengths, torch.device("cpu"))
    with compiling_for(card.arch) as reports:
        problem.solve(problem.scratch(card), problem.blank_output())
    return reports
