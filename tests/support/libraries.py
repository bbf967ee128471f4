"""Imports what vLLM needs on any platform, and fills the tables that it would fill."""

import os
import sys

from tests.support.shortcuts import import_available

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # as vLLM sets it before it imports torch
# Once torch has asked CUDA's driver for devices, vLLM spawns its workers and does not fork them.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", CUDA_VISIBLE_DEVICES="")
# Triton settles whether its own functions, such as tl.sum, are interpreted as it is imported.
os.environ["TRITON_INTERPRET"] = "1"
import_available(
    *("torch._dynamo", "torch._inductor.pattern_matcher", "torch._inductor.lowering"),
    *("transformers.generation.utils", "transformers.modeling_utils"),
    *("transformers.processing_utils", "transformers.models.llama.modeling_llama"),
    *("transformers.models.auto.processing_auto", "transformers.models.auto.modeling_auto"),
    *("aiohttp", "compressed_tensors", "fastapi", "openai.types.responses", "scipy.signal"),
    *("triton.language", "xgrammar"),
)
for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):  # Each platform sets its own.
    os.environ.pop(name, None)
if conversions := sys.modules.get("transformers.conversion_mapping"):
    conversions.get_checkpoint_conversion_mapping("llama")
