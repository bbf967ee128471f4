"""Declares fallbacks, and hands them to vLLM's kernel registry."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from vllm.triton_utils.dispatcher import register_kernels

from vllm_accel.log import get_logger

logger = get_logger(__name__)

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Fallback:
    function: Callable[..., Any]
    is_kernel: bool  # launched as kernel[grid](...), and not a function that launches one


DECLARED: dict[str, Fallback] = {}
ORIGINALS: dict[str, Any] = {}


def replaces(name: str, *, kernel: bool = False) -> Callable[[Function], Function]:
    """Stand in for `vllm.v1.<name>`, whose parameters must come in the same order.

    Parameters annotated `Array` get NumPy views of their tensors. A kernel's fallback takes the
    launch grid first. A fallback may return NotImplemented to leave a rare case to the original.
    """

    def declare(function: Function) -> Function:
        DECLARED[f"vllm.v1.{name}"] = Fallback(function, kernel)
        return function

    return declare


def install() -> None:
    overrides = {}
    for name in DECLARED.keys() - ORIGINALS.keys():
        try:
            original = pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            original = None
        if original is None or not _fits(DECLARED[name], original):
            logger.warning("%s differs in this vLLM, so it runs in Triton's interpreter.", name)
            continue
        ORIGINALS[name] = original
        overrides[name] = adapt(DECLARED[name], original)
    with warnings.catch_warnings():  # It looks at every module's attributes, deprecated or not.
        warnings.simplefilter("ignore", FutureWarning)
        register_kernels(overrides)


def _fits(fallback: Fallback, original: Any) -> bool:
    ours = list(inspect.signature(fallback.function).parameters)
    if fallback.is_kernel:
        return ours[1:] == [name.removesuffix("_ptr") for name in original.arg_names]
    # Options that we do not name go to the original whenever they are set.
    named = [name for name in ours if name != "options"]
    theirs = list(inspect.signature(original).parameters)
    return named == (theirs[: len(named)] if named != ours else theirs)


def adapt(fallback: Fallback, original: Any) -> Any:
    """The fallback, called as the original is."""
    function = fallback.function
    parameters = inspect.signature(function).parameters.values()
    arrays = {p.name for p in parameters if p.annotation in (Array, Array | None)}
    positions = [index for index, p in enumerate(parameters) if p.name in arrays]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = list(args)
        for index in positions:
            if index < len(values) and values[index] is not None:
                values[index] = values[index].numpy()
        keywords = {
            name: value.numpy() if name in arrays and torch.is_tensor(value) else value
            for name, value in kwargs.items()
        }
        result = function(*values, **keywords)
        if result is not NotImplemented:
            return result
        if fallback.is_kernel:
            return original[args[0]](*args[1:], **kwargs)
        return original(*args, **kwargs)

    return _Launcher(call) if fallback.is_kernel else call


@dataclass(frozen=True)
class _Launcher:
    call: Callable[..., Any]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, num_warps: int = 0, num_stages: int = 0, **kwargs: Any) -> None:
            self.call(grid, *args, **kwargs)

        return launch
