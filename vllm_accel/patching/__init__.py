"""The mechanism that carries our changes to upstream. The changes themselves are in patches/."""

from vllm_accel.compat.configs import Speculation
from vllm_accel.compat.version import Span
from vllm_accel.findings import Consequence
from vllm_accel.patching.edits import Edits, Original
from vllm_accel.patching.patch import Feature, Fix, Hook, Misfit

__all__ = [
    "Consequence",
    "Edits",
    "Feature",
    "Fix",
    "Hook",
    "Misfit",
    "Original",
    "Span",
    "Speculation",
]
