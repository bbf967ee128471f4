"""The imports that every engine pays for, made once for all forked test processes."""

from importlib import import_module

from tests.support import shortcuts

with shortcuts.preloading():
    for module in ("entrypoints.llm", "v1.engine.core", "v1.worker.gpu_worker", "tool_parsers"):
        import_module(f"vllm.{module}")
    import_module("vllm.compilation.backends")
    shortcuts.import_libraries()
