"""Runs an engine in a process of its own, since it cannot be unloaded, logs a lot, and may hang."""

import math
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from vllm_accel.causes import first_line
from vllm_accel.tools.files import write_atomically
from vllm_accel.tools.redaction import hidden
from vllm_accel.tools.serve_command import UsageError

GRACE_SECONDS = 3
Result = TypeVar("Result")


class ProcessFailure(Exception):
    """The function raised, or its process crashed or hung."""


def announce(step: str) -> None:
    print(hidden(step), file=sys.stderr, flush=True)


def log_file(folder: Path, name: str) -> Path:
    return folder / f"{re.sub(r'[^A-Za-z0-9_]+', '-', hidden(name))[-200:]}.log"


def call(
    function: Callable[..., Result],
    *args: object,
    variables: Mapping[str, str] | None = None,
    log: Path | None = None,
    timeout: float = math.inf,
    callback: Callable[..., None] | None = None,
) -> Result:
    """Return `function(*args)` from a new process. Raises ProcessFailure, or its UsageError.

    What it prints goes to `log`, without secrets. A `callback` runs in this process, and the
    function gets a stand-in for it as a last argument.
    """
    pipe, far_end = multiprocessing.Pipe()
    # With our own import path, and not the current folder, which may hold a clone of vLLM.
    program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as p; p._serve()"
    # The file has no name, so vLLM's echo of a secret is never left behind, even if we are killed.
    with pipe, far_end, tempfile.TemporaryFile("a+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-c", program, str(far_end.fileno()), *map(str, sys.path)],
            env={**os.environ, **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[far_end.fileno()],
            # A group and not a session, which Linux would schedule apart from the user's own.
            preexec_fn=os.setpgrp,
        )
        try:
            far_end.close()
            for finished, value in _replies(
                process, pipe, (function, args, bool(callback)), timeout
            ):
                if callback and not finished:
                    callback(*value)
            with suppress(subprocess.TimeoutExpired):  # An engine's own shutdown can hang.
                process.wait(GRACE_SECONDS)
        finally:
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # vLLM's workers hold the card.
            if log:
                output.seek(0)
                write_atomically(log, hidden(output.read()))
    if isinstance(value, ProcessFailure | UsageError):
        raise type(value)(hidden(str(value)))
    return value


def _replies(
    process: subprocess.Popen[bytes], pipe: Connection, job: object, timeout: float
) -> Iterator[tuple[bool, Any]]:
    deadline = time.monotonic() + timeout
    with suppress(EOFError, ConnectionError):
        pipe.send(job)
        while process.poll() is None or pipe.poll():  # Forked workers keep the pipe open.
            if time.monotonic() > deadline:
                raise ProcessFailure(f"it did not finish in {timeout:g} seconds")
            if pipe.poll(0.1):
                yield (reply := pipe.recv())
                if reply[0]:
                    return
    status = process.wait()
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    raise ProcessFailure(f"it crashed ({cause})")


def _serve() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    try:
        function, args, calls_back = pipe.recv()
        if calls_back:
            args = *args, lambda *values: pipe.send((False, values))
        result = function(*args)
    except BaseException as error:
        traceback.print_exc()
        result = error if isinstance(error, UsageError) else ProcessFailure(first_line(error))
    sys.stdout.flush()
    pipe.send((True, result))


def _end_with_parent() -> None:
    os.read(0, 1)  # The pipe closes however the parent ends, SIGKILL included.
    os.killpg(0, signal.SIGKILL)
