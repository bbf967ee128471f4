"""Runs functions in processes that see another machine than this one."""

import functools
import io
import multiprocessing
import os
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import redirect_stdout

import cloudpickle

from tests.support.isolated import IsolatedError, forget_host_platform, isolated


class SimulatedMachine:
    """`isolated`, with folders ahead on the import path and variables set from the very start.

    The slow third-party imports are made once. vLLM is imported anew in each call, because it
    settles on a platform and an architecture as it loads.
    """

    def __init__(self, paths, env, preload):
        self._launcher = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_enter,
            initargs=([str(path) for path in paths], env, preload),
        )

    def run(self, function, *args, env=None, **kwargs):
        call = cloudpickle.dumps((function, args, kwargs))
        output, error, result = self._launcher.submit(_launch, call, env).result()
        print(output)  # for capsys, and for failures
        if error:
            raise IsolatedError(error)
        return cloudpickle.loads(result)


def once(function):
    """Like `functools.cache`, but a failure is remembered too: many tests share each result."""

    @functools.cache
    def attempt(*args):
        future = Future()
        try:
            future.set_result(function(*args))
        except IsolatedError as error:
            future.set_exception(error)
        return future

    return lambda *args: attempt(*args).result()


def _enter(paths, env, preload):
    sys.path[:0] = paths
    forget_host_platform(os.environ)
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(env, PYTHONPATH=os.pathsep.join([*paths, *inherited]))
    multiprocessing.set_forkserver_preload([*preload, "tests.simulated.preload"])


def _launch(call, env):
    with redirect_stdout(io.StringIO()) as output:
        try:
            error, result = None, isolated(_call, call, env=env)
        except IsolatedError as failure:
            error, result = str(failure), None
    return output.getvalue(), error, result


def _call(call):
    """Pickles pass the launcher unopened, so it imports nothing of the tests'."""
    function, args, kwargs = cloudpickle.loads(call)
    return cloudpickle.dumps(function(*args, **kwargs))
