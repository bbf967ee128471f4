"""Runs a function in a process of its own, since an engine and its plugins cannot be unloaded."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import cloudpickle

from tests.support import shortcuts

TIME_LIMIT_SECONDS = 900

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["tests.support.host_preload"])
_spawning = multiprocessing.get_context("spawn")


def forget_host_platform(environment):
    """Remove what the host platform sets in a test process, once any test there has used vLLM."""
    for name in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES"):
        environment.pop(name, None)
    return environment


class IsolatedError(Exception):
    """The function raised. Carries the traceback as text."""


def isolated(function, *args, env=None, fresh=False, **kwargs):
    """Return `function(*args, **kwargs)`, computed in a new process with `env` set.

    The process is forked from one that has imported vLLM and chosen its platform, but loaded no
    general plugin. With `fresh` it has imported nothing. The engine core runs in that process.
    """
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        result, output = Path(folder, "result"), Path(folder, "output")
        call = cloudpickle.dumps((function, args, kwargs))
        process = (_spawning if fresh else _forking).Process(
            target=_child, args=(call, environment, result, output)
        )
        process.start()
        try:
            process.join(TIME_LIMIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if output.exists():
                print(output.read_text(errors="replace"))  # for capsys, and for failures
        if not result.exists():
            raise IsolatedError(f"the process died or hung (exit code {process.exitcode})")
        succeeded, value = cloudpickle.loads(result.read_bytes())
    if not succeeded:
        raise IsolatedError(value)
    return value


def _child(call, environment, result, output):
    os.setpgid(0, 0)
    os.environ.update(environment)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    importlib.invalidate_caches()
    shortcuts.install()
    try:
        function, args, kwargs = cloudpickle.loads(call)
        outcome = cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        outcome = cloudpickle.dumps((False, traceback.format_exc()))
    result.write_bytes(outcome)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # An engine's own shutdown is slow, and the parent ends the whole group.
