"""What vLLM imports that does not depend on the platform."""

import sys

import torch._dynamo
import torch._inductor.pattern_matcher  # noqa: F401
import transformers.generation.utils
import transformers.modeling_utils
import transformers.processing_utils  # noqa: F401
import xgrammar  # noqa: F401

# The vendors' builds of vLLM lack this CUDA extension, which PyPI's cannot load without a driver.
sys.modules["vllm.cumem_allocator"] = None
