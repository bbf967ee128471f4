"""The mechanism that carries our changes to upstream. The changes themselves are in patches/."""

from vllm_accel.compat.configs import Speculation as Speculation
from vllm_accel.compat.version import Span as Span
from vllm_accel.findings import Consequence as Consequence
from vllm_accel.patching.edits import Edits as Edits
from vllm_accel.patching.edits import Original as Original
from vllm_accel.patching.patch import Feature as Feature
from vllm_accel.patching.patch import Fix as Fix
from vllm_accel.patching.patch import Hook as Hook
from vllm_accel.patching.patch import wraps as wraps
from vllm_accel.patching.probes import Misfit as Misfit
