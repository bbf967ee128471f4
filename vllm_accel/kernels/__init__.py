"""Kernels and their references. Nothing here imports vLLM."""
