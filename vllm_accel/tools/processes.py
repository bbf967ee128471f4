"""Runs an engine in a process of its own. It cannot be unloaded, logs a lot, and may hang."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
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
    """The code raised, or its process crashed or hung."""


class Remote:
    """Builds `factory(*args)` on entry. What its process prints is added to `log`.

    Entering and streaming raise ProcessFailure, or the code's own UsageError.
    """

    def __init__(
        self,
        log: Path,
        factory: Callable[..., Any],
        *args: Any,
        variables: Mapping[str, str] | None = None,
        timeout: float = math.inf,
    ) -> None:
        self._log, self._recipe = log, (factory, args)
        self._variables, self._timeout = variables or {}, timeout

    def __enter__(self) -> "Remote":
        self._deadline = time.monotonic() + self._timeout
        self._pipe, far_end = multiprocessing.Pipe()
        # With our own import path, and not the current folder, which may hold a clone of vLLM.
        program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as p; p._serve()"
        with far_end, self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, str(far_end.fileno()), *map(str, sys.path)],
                env={**os.environ, **self._variables},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                # A group and not a session, which Linux would schedule apart from the user's own.
                preexec_fn=os.setpgrp,
            )
        try:
            list(self._ask(self._recipe))
        except BaseException:
            self.__exit__(BaseException)
            raise
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._pipe.close()
        with self._process:
            try:
                with suppress(subprocess.TimeoutExpired):  # An engine's own shutdown can hang.
                    self._process.wait(0 if error else GRACE_SECONDS)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)  # vLLM's workers hold the card
        if self._log.is_file():  # It may be kept, and vLLM logs what it was given.
            write_atomically(self._log, hidden(self._log.read_text(errors="replace")))

    def stream(self, method: str, *args: Any) -> Iterator[Any]:
        """What that generator method yields, as it comes."""
        return self._ask((method, args))

    def _ask(self, request: object) -> Iterator[Any]:
        try:
            self._pipe.send(request)
            while reply := self._receive():
                if isinstance(reply, Exception):
                    raise reply
                yield from reply
        except (EOFError, ConnectionError):
            self.__exit__(None)
            status = self._process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ProcessFailure(f"it crashed ({cause})") from None

    def _receive(self) -> Any:
        while not self._pipe.poll(0.1):
            # Forked workers keep the pipe open.
            if self._process.poll() is not None and not self._pipe.poll():
                raise EOFError
            if time.monotonic() > self._deadline:
                raise ProcessFailure(f"it did not finish in {self._timeout:g} seconds")
        return self._pipe.recv()


def call(
    function: Callable[..., Result],
    *args: Any,
    variables: Mapping[str, str],
    log: Path,
    timeout: float,
) -> Result:
    """Raises ProcessFailure, or the function's UsageError. What it prints replaces `log`."""
    log.unlink(missing_ok=True)
    with Remote(log, _Caller, variables=variables, timeout=timeout) as remote:
        [result] = remote.stream("call", function, args)
    return result


class _Caller:
    def call(self, function: Callable[..., Result], args: tuple[Any, ...]) -> Iterator[Result]:
        yield function(*args)


def _serve() -> None:
    """Each reply is a list of one item, an error, or an empty list for the end."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    try:
        factory, args = pipe.recv()
        instance = factory(*args)
        while True:
            pipe.send([])
            try:
                method, args = pipe.recv()
            except EOFError:
                return
            for item in getattr(instance, method)(*args):
                pipe.send([item])
    except Exception as error:
        traceback.print_exc()
        sys.stdout.flush()
        cause = hidden(first_line(error))
        pipe.send(error if isinstance(error, UsageError) else ProcessFailure(cause))


def _end_with_parent() -> None:
    """The pipe closes however the parent ends, SIGKILL included."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
