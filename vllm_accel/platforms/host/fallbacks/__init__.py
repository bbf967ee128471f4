"""NumPy forms of the Triton kernels that model runner V2 launches in each step.

Triton's interpreter gives the same results, a thousand times slower. It remains the reference in
the tests, and runs whatever has no fallback.
"""

from vllm_accel.platforms.host.fallbacks import block_tables, drafting, inputs, logits, sampling
from vllm_accel.platforms.host.fallbacks.registry import install

__all__ = ["block_tables", "drafting", "inputs", "install", "logits", "sampling"]
