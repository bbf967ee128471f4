"""Declares fallbacks, and hands them to vLLM's kernel registry."""

import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray
from vllm.triton_utils.dispatcher import register_kernels

from vllm_accel.log import get_logger

logger = get_logger(__name__)

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

DECLARED: dict[str, tuple[Callable[..., Any], Collection[str]]] = {}
_REQUIRED = inspect.Parameter.empty
_ARRAY_TYPES = (Array, Array | None)
_LAYOUT_SUFFIXES = ("_stride", "BLOCK_SIZE", "_PO2")


def replaces(name: str, ignoring: Collection[str] = ()) -> Callable[[Function], Function]:
    """Declare a stand-in for `vllm.v1.<name>`, which gets the arguments that it names.

    Parameters annotated `Array` get NumPy views, and `grid` gets a kernel's launch grid. Strides,
    tile sizes and the parameters in `ignoring` cannot change the result. A call that sets any other
    parameter goes to the original, as does one for which the fallback returns NotImplemented.
    """

    def declare(function: Function) -> Function:
        DECLARED[f"vllm.v1.{name}"] = function, ignoring
        return function

    return declare


@functools.cache
def install() -> None:
    overrides = {}
    for name, (function, ignoring) in DECLARED.items():
        try:
            overrides[name] = adapt(function, pkgutil.resolve_name(name), ignoring)
        except (AttributeError, ImportError, TypeError) as error:
            logger.warning("%s runs in Triton's interpreter, which is slow: %s", name, error)
    with warnings.catch_warnings():  # It looks at every module's attributes, deprecated or not.
        warnings.simplefilter("ignore", FutureWarning)
        register_kernels(overrides)


def adapt(function: Callable[..., Any], original: Any, ignoring: Collection[str] = ()) -> Any:
    """Make the fallback callable as the original is. Raises TypeError if it does not fit."""
    is_kernel = hasattr(original, "arg_names")
    defaults = (
        dict.fromkeys(original.arg_names, _REQUIRED)
        if is_kernel
        else {p.name: p.default for p in inspect.signature(original).parameters.values()}
    )
    signature = inspect.signature(function)
    renamed = {name: name.removesuffix("_ptr") for name in [*defaults, *["grid"] * is_kernel]}
    passed = {name: short for name, short in renamed.items() if short in signature.parameters}
    signature.bind(**dict.fromkeys(passed.values()))
    arrays = [n for n in passed.values() if signature.parameters[n].annotation in _ARRAY_TYPES]
    unknown = [
        name
        for name in defaults
        if not (name in passed or renamed[name] in ignoring or name.endswith(_LAYOUT_SUFFIXES))
    ]
    if required := [name for name in unknown if defaults[name] is _REQUIRED]:
        raise TypeError(f"this vLLM also passes {', '.join(required)}")

    def call(*args: Any, grid: Any = None, **kwargs: Any) -> Any:
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs, "grid": grid}
        if all(arguments[name] is defaults[name] for name in unknown):
            values = {short: arguments[name] for name, short in passed.items()}
            for name in arrays:
                if values[name] is not None:
                    values[name] = values[name].numpy()
            if (result := function(**values)) is not NotImplemented:
                return result
        return (original[grid] if is_kernel else original)(*args, **kwargs)

    return _Launcher(call) if is_kernel else call


@dataclass(frozen=True)
class _Launcher:
    call: Callable[..., Any]

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.call, grid=grid)
