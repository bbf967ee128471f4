"""Lets vLLM's Triton kernels run on CPU tensors, in Triton's interpreter."""

import functools
import inspect
import os
from collections.abc import Callable
from types import MethodType
from typing import Any

import wrapt


def enable() -> None:
    """Select the interpreter. Triton reads this as vLLM defines its kernels."""
    os.environ["TRITON_INTERPRET"] = "1"
    # vLLM turns Triton off when it finds no driver, unless the devices are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def prepare() -> None:
    """Supply what the interpreter lacks. Call in a worker, before its first kernel runs."""
    import torch
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction
    from vllm.v1.sample.ops import topk_topp_sampler

    from vllm_accel.kernels.interpreter import mend_interpreter

    mend_interpreter()
    launch_as_on_a_card()
    # vLLM's launchers size their tiles by this on every platform but ROCm and XPU.
    torch.cuda.get_device_capability = lambda *_: (0, 0)

    topk_topp_sampler.HAS_TRITON = False  # That kernel fails here, and vLLM has a torch form.
    # In the interpreter a vendor's maths library returns None.
    for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt"):
        setattr(libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    libdevice.log1p = lambda x: tl.log(1 + x)
    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1

    # torch may have imported Triton before `enable`, which leaves tl.sum and its like compiled.
    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return InterpretedFunction(function.fn)(*args, **kwargs)

    def bind(function: Any, tensor: Any, _: type) -> Any:
        return function if tensor is None else MethodType(function, tensor)

    JITFunction.__call__ = call
    JITFunction.__get__ = bind


@functools.cache
def launch_as_on_a_card() -> None:
    """Make a launch behave as the kernels of recurrent layers expect."""
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import GridExecutor

    def with_the_grid(launch: Callable[..., Any], executor: Any, args: Any, kwargs: Any) -> Any:
        _bind_builtins_late(executor.fn)
        # The interpreter would show it pointers in place of tensors, and heed its changes to them.
        if callable(grid := executor.grid):
            named = {name: value for name, value in kwargs.items() if name in executor.arg_names}
            executor.grid = grid(inspect.getcallargs(executor.fn, *args, **named))
        try:
            return launch(*args, **kwargs)
        finally:
            executor.grid = grid

    def untuned(run: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
        tuner.configs = tuner.configs[:1]  # Timing them takes a driver.
        return run(*args, **kwargs)

    wrapt.wrap_function_wrapper(GridExecutor, "__call__", with_the_grid)
    wrapt.wrap_function_wrapper(Autotuner, "run", untuned)


@functools.cache
def _bind_builtins_late(kernel: Any) -> None:
    """Redirect a module's aliases of `tl.exp2` and its like, which the interpreter misses."""
    import triton.language as tl

    def late(name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(tl, name)(*args, **kwargs)

    for alias, value in list(kernel.__globals__.items()):
        if inspect.isfunction(value) and tl.core.is_builtin(value) and hasattr(tl, value.__name__):
            kernel.__globals__[alias] = functools.partial(late, value.__name__)
