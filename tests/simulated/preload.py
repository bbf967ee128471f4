"""What every simulated machine does before it imports vLLM."""

import sys

# The vendors' builds of vLLM lack this CUDA extension, which PyPI's cannot load without a driver.
sys.modules["vllm.cumem_allocator"] = None
