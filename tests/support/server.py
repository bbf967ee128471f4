"""A real `vllm serve` on loopback."""

import os
import runpy
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO
from urllib.request import ProxyHandler, build_opener

import openai
import psutil

START_SECONDS = 900


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log_path: Path

    @property
    def client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def get(self, route: str) -> str:
        with build_opener(ProxyHandler({})).open(self.url + route, timeout=60) as response:
            return response.read().decode()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")


@contextmanager
def serve(
    *arguments: object, env: dict[str, str] | None = None, forked: bool = False
) -> Iterator[Server]:
    """Run `vllm serve *arguments` until the block ends.

    With `forked`, the command and its engine are forks of this process, and share its imports.
    """
    port = free_port()
    command = [str(Path(sys.executable).with_name("vllm")), "serve", *map(str, arguments)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        process = (_fork if forked else _spawn)(command, env or {}, log)
        server = Server(f"http://127.0.0.1:{port}", process.pid, Path(log.name))
        try:
            wait_until_healthy(server, process)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(server.log())  # for failures


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _spawn(command: list[str], env: dict[str, str], log: TextIO) -> psutil.Process:
    return psutil.Popen(
        command, env=os.environ | env, stdout=log, stderr=log, start_new_session=True
    )


def _fork(command: list[str], env: dict[str, str], log: TextIO) -> psutil.Process:
    if pid := os.fork():
        return psutil.Process(pid)
    try:
        os.setpgid(0, 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        os.environ.update(
            env, VLLM_WORKER_MULTIPROC_METHOD="fork", VLLM_ENABLE_V1_MULTIPROCESSING="1"
        )
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def wait_until_healthy(server: Server, process: psutil.Process, route: str = "/health") -> None:
    deadline = time.monotonic() + START_SECONDS
    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        with suppress(OSError):
            server.get(route)
            return
        time.sleep(0.5)
    raise RuntimeError(f"The server did not start:\n{server.log()[-4000:]}")
