"""Importing this installs the simulated card, and then all of vLLM that every engine needs."""

import sys
from importlib import import_module

from tests.support.shortcuts import import_available

sys.modules.update(flashinfer=None, cutlass=None)  # PyPI's vLLM brings them, and AMD's does not.
sys.modules["vllm._moe_C"] = None  # On 0.18 it loads without a driver, and takes our names.
sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = None  # Likewise. AMD's vLLM has neither.
sys.modules["vllm.vllm_flash_attn._vllm_fa3_C"] = None
import_module("tests.simulated.rocm_card.device").install()
import_module("tests.simulated.rocm_card.operators").install()
for module in (
    "entrypoints.llm",
    "tool_parsers",
    "v1.engine.async_llm",
    "v1.engine.core",
    "v1.executor.multiproc_executor",
    "v1.worker.gpu_worker",
    "v1.worker.gpu_model_runner",
    "v1.worker.gpu.model_runner",
    "compilation.backends",
    "model_executor.models.deepseek_eagle3",
    "model_executor.models.llama_eagle3",
):
    import_available(f"vllm.{module}")
import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
