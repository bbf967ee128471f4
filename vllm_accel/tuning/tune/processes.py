"""Runs a function in a process of its own, where a crash or a hang costs that call alone."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from vllm_accel.causes import first_line
from vllm_accel.serve_command import UsageError

Result = TypeVar("Result")


class ProcessFailure(Exception):
    """The function raised, or its process crashed or hung."""


def call(
    function: Callable[..., Result],
    *args: Any,
    variables: Mapping[str, str],
    log: Path,
    timeout: float,
) -> Result:
    """Raises ProcessFailure, or the function's UsageError. What it prints goes to `log`."""
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as output:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        # Not `-m`, which would import a clone of vLLM from the current folder.
        program = f"import sys; sys.path[:] = sys.path[1:]; import {__name__} as p; p._serve()"
        with subprocess.Popen(
            [sys.executable, "-c", program, folder],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            # A group and not a session, which Linux would schedule apart from the user's own.
            preexec_fn=os.setpgrp,
        ) as process:
            try:
                status = process.wait(timeout)
            except subprocess.TimeoutExpired:
                raise ProcessFailure(f"it did not finish in {timeout:g} seconds") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # vLLM's workers hold the card
        if not Path(folder, "result").exists():
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ProcessFailure(f"it crashed ({cause})")
        result = pickle.loads(Path(folder, "result").read_bytes())
    if isinstance(result, ProcessFailure | UsageError):
        raise result
    return result


def _serve() -> None:
    folder = Path(sys.argv[1])
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        function, args = pickle.loads((folder / "call").read_bytes())
        result = function(*args)
    except UsageError as error:
        result = error
    except Exception as error:
        traceback.print_exc()
        result = ProcessFailure(first_line(error))
    (folder / "partial").write_bytes(pickle.dumps(result))
    (folder / "partial").rename(folder / "result")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # An engine's own shutdown is slow, and can hang.


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
