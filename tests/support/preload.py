"""The imports that every engine pays for, made once for all forked test processes."""

import gc
from importlib import import_module

gc.disable()  # Nothing here is garbage, and looking for some takes a quarter of the time.
for module in ("vllm.entrypoints.llm", "vllm.v1.engine.core", "vllm.v1.worker.gpu_worker"):
    import_module(module)
import_module("vllm.compilation.backends")
gc.freeze()
gc.enable()
gc.collect = lambda *_: 0  # An engine asks nine times as it starts, which takes a second.
