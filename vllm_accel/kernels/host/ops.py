"""The CPU kernels that the rest of the package calls."""

from vllm_accel.kernels.host.reference import paged_attention, store_kv

__all__ = ["paged_attention", "store_kv"]
