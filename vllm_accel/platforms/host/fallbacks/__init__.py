"""NumPy forms of the Triton kernels that model runner V2 launches in each step.

Triton's interpreter gives the same results, a thousand times slower. It remains the reference in
the tests, and runs whatever has no fallback.
"""

from vllm_accel.platforms.host.fallbacks import (  # noqa: F401  (importing declares them)
    block_tables,
    drafting,
    inputs,
    logits,
    logprobs,
    ngram,
    sampling,
)
from vllm_accel.platforms.host.fallbacks.registry import install

__all__ = ["install"]
