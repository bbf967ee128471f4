"""Imports what the host's engines and commands need, unless a patch waits for it."""

from importlib import import_module

from tests.support.shortcuts import import_available

import_module("tests.support.preload")
import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
import_available("vllm.entrypoints.common.cli_args", "vllm.model_executor.models.transformers")
