"""Fork servers: processes that make the slow imports once, and fork for each call.

They form a tree. A root imports torch and the other libraries, and each machine's server is a fork
of a root. All of a test run's workers share them, and they end when that run does.
"""

import hashlib
import importlib
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import cloudpickle
import psutil
from filelock import FileLock

from tests.support import shortcuts

TIME_LIMIT_SECONDS = 900
_SHARED = "TEST_FORK_SERVERS"
_ROOT = str(Path(__file__).parents[2])

if _SHARED not in os.environ:
    _own_folder = TemporaryDirectory(prefix="fork-servers-", ignore_cleanup_errors=True)
    os.environ[_SHARED] = f"{os.getpid()}:{_own_folder.name}"
_OWNER, _FOLDER = os.environ[_SHARED].split(":", 1)
# A server outlives the test that starts it, so it must not take variables that the test has set.
_UNTOUCHED_ENVIRONMENT = dict(os.environ)


class IsolatedError(Exception):
    """The function raised. Carries the traceback as text."""


@dataclass(frozen=True)
class ForkServer:
    """Starts at its first call. It adds `paths` and `env` to its parent's, then imports."""

    preload: list
    paths: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    parent: "ForkServer | None" = None

    def call(self, function, args, kwargs, env, cwd=None):
        """Return the function's result, computed in a fork. Without `cwd`, in a scratch folder."""
        return _call(self._fork, function, args, kwargs, env, cwd)

    def _fork(self, folder):
        name = hashlib.sha256(repr((sys.executable, self)).encode()).hexdigest()[:12]
        home = Path(_FOLDER, name)
        with FileLock(f"{home}.lock"):
            if not home.exists():
                self._start(home)
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(str(home / "socket"))
            except OSError:
                log = (home / "output").read_text(errors="replace")
                raise IsolatedError(f"A fork server is not running:\n{log}") from None
            connection.sendall(bytes(folder))
            return int(connection.recv(32))

    def _start(self, home):
        home.mkdir()
        _write_request(home, _serve, (self, home), {}, home)
        if self.parent:
            pid = self.parent._fork(home)
        else:  # Some variables, such as LD_LIBRARY_PATH, count only as a program starts.
            pid = _spawn(home, _UNTOUCHED_ENVIRONMENT | self.env)
        for _ in range(10 * TIME_LIMIT_SECONDS):
            if (home / "ready").exists() or _has_ended(pid, 0.1):
                return


def call_in_new_program(function, args, kwargs, env):
    """Return the function's result, computed by a Python that has imported nothing."""
    return _call(lambda folder: _spawn(folder, env), function, args, kwargs, env, Path.cwd())


def _call(start, function, args, kwargs, env, cwd):
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        _write_request(folder, _with_shortcuts, (function, args, kwargs), env, cwd or folder)
        pid = start(folder)
        try:
            _has_ended(pid, TIME_LIMIT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            if (folder / "output").exists():
                print((folder / "output").read_text(errors="replace"))  # for capsys, and failures
        if not (folder / "result").exists():
            raise IsolatedError("the process died or hung")
        succeeded, value = cloudpickle.loads((folder / "result").read_bytes())
    if not succeeded:
        raise IsolatedError(value)
    return value


def _write_request(folder, function, args, env, cwd):
    """The call is pickled apart, because opening it imports modules that need the rest."""
    paths = [str(Path(path).absolute()) for path in sys.path]
    request = cloudpickle.dumps((function, args)), env, cwd, paths
    (folder / "request").write_bytes(cloudpickle.dumps(request))


def _spawn(folder, env):
    program = f"import sys; sys.path[0] = {_ROOT!r}; import {__name__} as f; f._run(sys.argv[1])"
    command = [sys.executable, "-c", program, folder]
    env = env | {_SHARED: f"{_OWNER}:{_FOLDER}"}
    return os.posix_spawn(sys.executable, command, env)


def _has_ended(pid, seconds):
    try:
        psutil.Process(pid).wait(seconds)
    except psutil.TimeoutExpired:
        return False
    except psutil.NoSuchProcess:
        pass
    return True


def _run(folder):
    """Carry out the request in that folder, in this new process, and exit."""
    folder = Path(folder)
    try:
        os.setpgid(0, 0)
        with Path(os.devnull).open() as nothing, (folder / "output").open("w") as output:
            for file, number in ((nothing, 0), (output, 1), (output, 2)):
                os.dup2(file.fileno(), number)
        call, env, cwd, paths = cloudpickle.loads((folder / "request").read_bytes())
        os.environ.update(env)
        os.chdir(cwd)
        sys.path += [path for path in paths if path not in sys.path]
        importlib.invalidate_caches()
        function, args = cloudpickle.loads(call)
        outcome = cloudpickle.dumps((True, function(*args)))
    except BaseException:
        outcome = cloudpickle.dumps((False, traceback.format_exc()))
    try:
        (folder / "result").write_bytes(outcome)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0)  # An engine's own shutdown is slow, and the caller ends the whole group.


def _with_shortcuts(function, args, kwargs):
    shortcuts.install()
    return function(*args, **kwargs)


def _serve(server, home):
    os.environ.update(server.env)
    if paths := [str(path) for path in server.paths]:
        sys.path[:0] = paths
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *inherited])
    try:
        with shortcuts.preloading():
            for module in server.preload:
                importlib.import_module(module)
    except Exception:
        traceback.print_exc()
        raise
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks leave no zombies
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(home / "socket"))
        listener.listen()
        listener.settimeout(1)
        (home / "ready").touch()
        while psutil.pid_exists(int(_OWNER)):
            with suppress(TimeoutError, ConnectionError), listener.accept()[0] as connection:
                folder = connection.recv(4096).decode()
                sys.stdout.flush()
                if not (pid := os.fork()):
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    listener.close()
                    connection.close()
                    _run(folder)
                connection.sendall(str(pid).encode())
