"""Makes Triton's interpreter compute in bfloat16 and fp8 as a card does.

As shipped (3.6 to 3.8) it computes with the bit patterns of bfloat16 values as integers, truncates
where a card rounds, and turns an fp8 NaN into a number. None of that raises an error.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

_TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e4b8": torch.float8_e4m3fnuz,
}


def interpreting() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def mend_interpreter() -> None:
    """Mend it for this process, for every kernel. Compiled kernels are not affected."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    convert, dot = interpreter._convert_float, builder.create_dot

    def convert_with_torch(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        known = source.name in _TORCH_TYPES and target.name in _TORCH_TYPES
        if not known or target.is_fp8():  # A card saturates on the way to fp8, and torch does not.
            return convert(data, source, target, rounding)
        bits = torch.from_numpy(data.flatten().view(np.uint8))
        converted = bits.view(_TORCH_TYPES[source.name]).to(_TORCH_TYPES[target.name])
        unsigned = f"uint{target.primitive_bitwidth}"
        return converted.view(torch.uint8).numpy().view(unsigned).reshape(data.shape)

    def dot_in_float32(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        a, b = (self.cast_impl(x, tl.float32) if x.dtype.scalar.is_bf16() else x for x in (a, b))
        return dot(self, a, b, *rest)

    def argument(value: Any) -> Any:
        if not isinstance(value, bool):  # It would hold one in 32 bits, and then refuse that.
            return as_argument(value)
        return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)

    as_argument, interpreter._implicit_cvt = interpreter._implicit_cvt, argument
    interpreter._convert_float = convert_with_torch
    builder.create_dot = dot_in_float32
    _compute_bfloat16_in_float32()
    # A quarter of its time goes on overflow checks, whose results only debug mode looks at.
    running = interpreter.interpreter_builder
    running.options = replace(running.options, sanitize_overflow=running.options.debug)


def _compute_bfloat16_in_float32() -> None:
    """And round each result, as a card does. Triton itself widens for the other reductions."""
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast, total = builder.cast_impl, interpreter.ReduceOps.sum

    def is_bfloat16(value: Any) -> bool:
        return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar.is_bf16()

    def widened(operation: Callable[..., Any]) -> Callable[..., Any]:
        def compute(self: Any, *args: Any) -> Any:
            if not is_bfloat16(args[0]):
                return operation(self, *args)
            wide = (cast(self, x, tl.float32) if is_bfloat16(x) else x for x in args)
            result = operation(self, *wide)
            if result.data.dtype == bool:
                return interpreter.TensorHandle(result.data, tl.int1)
            return cast(self, result, tl.bfloat16)

        return compute

    def cast_by_way_of_float32(self: Any, value: Any, target: Any) -> Any:
        if target.scalar.is_bf16():
            value = cast(self, value, tl.float32)
        return cast(self, value, target)

    def sum_in_float32(self: Any, values: Any) -> Any:
        if not is_bfloat16(values.handle):
            return total(self, values)
        return total(self, values.to(tl.float32)).to(tl.bfloat16)

    for name in ("unary_op", "binary_op", "create_fma"):
        setattr(builder, name, widened(getattr(builder, name)))
    builder.cast_impl = cast_by_way_of_float32
    builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)
    interpreter.ReduceOps.sum = sum_in_float32
