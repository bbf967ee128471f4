"""Benchmarks of the verify kernels. They need torch, Triton and the source of vLLM 0.35."""
