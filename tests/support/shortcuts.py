"""Spares forked test processes work that changes no result.

Tests that start a program of their own, such as the README's `vllm serve`, run without these.
"""

import gc
import inspect
import logging
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import wrapt


@contextmanager
def preloading():
    """Make a fork server's imports within this."""
    gc.disable()  # Nothing here is garbage, and looking for some takes a quarter of the time.
    yield
    inspect.getmodule(compile("", "nowhere", "exec"))  # fills its table of every module's file
    gc.freeze()
    gc.enable()


def import_available(*modules):
    """Import the modules that this line's packages have."""
    for module in modules:
        with suppress(ModuleNotFoundError):
            import_module(module)


def install():
    gc.collect = lambda *_: 0  # An engine asks nine times as it starts, which takes a second.
    gc.set_threshold(100_000)  # What it imports and builds stays to the end.
    wrapt.wrap_function_wrapper(logging.Logger, "setLevel", _unless_unchanged)
    wrapt.register_post_import_hook(_search_only_vllm, "vllm.triton_utils.dispatcher")
    wrapt.register_post_import_hook(_inspect_in_process, "vllm.model_executor.models.registry")
    wrapt.register_post_import_hook(_fewer_segments, "vllm.v1.attention.backends.triton_attn")
    wrapt.register_post_import_hook(_quicken_interpreter, "triton")


def _quicken_interpreter(_):
    """Triton may import its interpreter before its language is complete, so wait for both."""
    install = "tests.support.quick_triton:install"
    wrapt.register_post_import_hook(install, "triton.runtime.interpreter")


def _fewer_segments(backend):
    """The interpreter runs a program for each of 16 or 64 segments, and our texts fill three."""

    def without_64(init, builder, args, kwargs):
        with mock.patch.object(type(backend.current_platform), "num_compute_units", return_value=1):
            init(*args, **kwargs)

    backend.NUM_PAR_SOFTMAX_SEGMENTS = 2
    wrapt.wrap_function_wrapper(backend.TritonAttentionMetadataBuilder, "__init__", without_64)


def _unless_unchanged(set_level, logger, args, kwargs):
    """vLLM resets some 600 loggers for a config, and each reset clears the caches of all."""
    if args != (logger.level,):
        set_level(*args, **kwargs)


def _search_only_vllm(dispatcher):
    """To replace a kernel, vLLM looks for it in every attribute of some 6,000 modules."""

    class Modules(wrapt.ObjectProxy):
        def values(self):
            return [module for name, module in self.items() if name.startswith("vllm")]

    dispatcher.sys = SimpleNamespace(modules=Modules(sys.modules))


def _inspect_in_process(registry):
    """vLLM starts a process of 15 s for each architecture that it has not cached."""
    in_subprocess = registry._run_in_subprocess

    def run(function):
        is_inspection = function.__module__ == registry.__name__
        return function() if is_inspection else in_subprocess(function)

    registry._run_in_subprocess = run
