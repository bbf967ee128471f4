"""The mechanism that carries our changes to upstream. The changes themselves are in patches/."""

from vllm_accel.patching.edits import Edits
from vllm_accel.patching.patch import Misfit, Patch

__all__ = ["Edits", "Misfit", "Patch"]
