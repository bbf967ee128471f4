"""Imports the parts of vLLM that every engine needs, which chooses the platform."""

from importlib import import_module

for module in ("entrypoints.llm", "v1.engine.core", "v1.worker.gpu_worker", "tool_parsers"):
    import_module(f"vllm.{module}")
import_module("vllm.compilation.backends")
