"""Makes Triton's interpreter compute in bfloat16 and fp8 as a card does.

As shipped (3.6 to 3.8) it multiplies the bit patterns of bfloat16 matrices as integers, truncates
where a card rounds, and turns an fp8 NaN into a number. None of that raises an error.
"""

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
    # A quarter of its time goes on overflow checks, whose results only debug mode looks at.
    running = interpreter.interpreter_builder
    running.options = replace(running.options, sanitize_overflow=running.options.debug)
