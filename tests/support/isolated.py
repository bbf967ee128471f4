"""Runs a function in a process of its own, since an engine and its plugins cannot be unloaded."""

import os
from pathlib import Path

from tests.support.forking import TIME_LIMIT_SECONDS, ForkServer, IsolatedError, call_in_new_program

__all__ = ["TIME_LIMIT_SECONDS", "IsolatedError", "forget_host_platform", "isolated"]

IN_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
LIBRARIES = ForkServer(["tests.support.libraries"])
_HOST = ForkServer(["tests.support.host_preload"], parent=LIBRARIES)


def forget_host_platform(environment):
    """Remove what the host platform sets in a test process, once any test there has used vLLM."""
    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        environment.pop(name, None)
    return environment


def isolated(function, *args, env=None, fresh=False, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a new process with `env` set.

    The process is forked from one that has imported vLLM and chosen its platform, but loaded no
    general plugin. With `fresh` it has imported nothing. The engine core runs in that process.
    """
    environment = {**os.environ, **IN_ONE_PROCESS, **(env or {})}
    if fresh:
        return call_in_new_program(function, args, kwargs, environment)
    return _HOST.call(function, args, kwargs, environment, Path.cwd())
