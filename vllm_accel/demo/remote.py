"""Keeps an object in a process of its own, since an engine cannot be unloaded, and logs a lot."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm_accel.causes import first_line
from vllm_accel.serve_command import UsageError

GRACE_SECONDS = 3


class RemoteError(Exception):
    """The object raised, or its process died."""


class Remote:
    """Builds `factory(*args)` on entry. What its process prints goes to `log`."""

    def __init__(self, log: Path, factory: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, self._far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._far_end, log, factory, args))

    def __enter__(self) -> "Remote":
        self._process.start()
        self._far_end.close()
        try:
            list(self._replies())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid or 0, signal.SIGKILL)  # with any workers, which hold a card
        self._process.kill()
        self._process.join()

    def stream(self, method: str, *args: Any) -> Iterator[Any]:
        """What that generator method yields, as it comes. Raises RemoteError or UsageError."""
        self._pipe.send((method, args))
        return self._replies()

    def _replies(self) -> Iterator[Any]:
        try:
            while (reply := self._pipe.recv()) is not None:
                if isinstance(reply, Exception):
                    raise reply
                yield reply
        except (EOFError, ConnectionError):
            raise RemoteError("its process died, perhaps for lack of memory") from None


def _serve(pipe: Connection, log: Path, factory: Callable[..., Any], args: tuple[Any, ...]) -> None:
    os.setpgid(0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        instance = factory(*args)
        while True:
            pipe.send(None)
            method, args = pipe.recv()
            for item in getattr(instance, method)(*args):
                pipe.send(item)
    except (EOFError, ConnectionError):  # The parent has finished, or is gone.
        return
    except Exception as error:
        traceback.print_exc()
        pipe.send(error if isinstance(error, UsageError) else RemoteError(first_line(error)))
