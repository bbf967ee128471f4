"""Runs functions in processes that see another machine than this one."""

import functools
from concurrent.futures import Future

from tests.support.forking import ForkServer, IsolatedError
from tests.support.isolated import IN_ONE_PROCESS, LIBRARIES


class SimulatedMachine:
    """`isolated`, with folders ahead on the import path, and variables set before vLLM loads.

    Unless `preload` imports vLLM, each call does, because vLLM settles on a platform and an
    architecture as it loads. A call runs in a scratch folder, and sees none of the test's
    variables.
    """

    def __init__(self, paths, env, preload, parent=LIBRARIES):
        self._server = ForkServer(["tests.simulated.preload", *preload], paths, env, parent)

    def run(self, function, *args, env=None, **kwargs):
        return self._server.call(function, args, kwargs, IN_ONE_PROCESS | (env or {}))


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
