"""The imports that every engine pays for, made once for all forked test processes."""

import vllm.entrypoints.llm
import vllm.v1.engine.core
import vllm.v1.worker.gpu_worker  # noqa: F401
