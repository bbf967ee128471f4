"""Keeps a contestant loaded in a process of its own, so that several can take turns."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

Remote = Callable[..., Any]
"""Calls the contestant's method of that name, with those arguments."""

_loaded: list[object] = []


@contextmanager
def remote(
    factory: Callable[..., object], *args: object, variables: Mapping[str, str] | None = None
) -> Iterator[Remote]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_load, factory, args, variables or {}).result()
        yield lambda method, *values: pool.submit(_call, method, values).result()


def _load(
    factory: Callable[..., object], args: tuple[object, ...], variables: Mapping[str, str]
) -> None:
    os.dup2(2, 1)  # vLLM logs where the results are printed.
    os.environ.update({"VLLM_LOGGING_LEVEL": "WARNING", **variables})
    _loaded.append(factory(*args))


def _call(method: str, args: tuple[object, ...]) -> object:
    return getattr(_loaded[0], method)(*args)
