"""Compiles the launches that our launcher really makes, for a card that is not there."""

import re
from dataclasses import dataclass
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.line import LINE
from vllm_accel.kernels.verify.launch import Card
from vllm_accel.kernels.verify.problems import random_problem


@dataclass(frozen=True)
class Report:
    """What the compiler says of one kernel."""

    assembly: str
    lds: int

    def figure(self, name):
        return int(re.search(rf"\.{name}:\s+(\d+)", self.assembly)[1])

    def spills(self):
        to_memory = self.figure("vgpr_spill_count") + self.figure("private_segment_fixed_size")
        # Older compilers park a few scalars in spare vector lanes under a window with sinks.
        return to_memory + (self.figure("sgpr_spill_count") if LINE == "0.35" else 0)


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


def compile_launches(card: Card, shape, lengths):
    """A report for each kernel that this batch launches, by name."""
    triton.runtime.driver.set_active(AbsentCard(card.arch))
    run, reports = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        assembly = compiled.asm.get("amdgcn") or compiled.asm["ptx"]
        reports[compiled.name] = Report(assembly, compiled.metadata.shared)

    problem = random_problem(shape, lengths, torch.device("cpu"))
    with patch.object(triton.JITFunction, "run", compile_only):
        problem.solve(problem.scratch(card), problem.blank_output())
    return reports
