"""Puts the C++ kernels into a loaded model."""

import torch
from vllm.config import VllmConfig


def replace_triton_kernels() -> None:
    """Keep the runner's bookkeeping and sampling out of Triton's interpreter."""


def accelerate(model: torch.nn.Module, config: VllmConfig) -> None:
    """Call once on the target and once on the draft, after their weights have loaded."""
