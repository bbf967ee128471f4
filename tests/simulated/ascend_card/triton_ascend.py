"""triton-ascend's driver and its additions to the language, for stock Triton's interpreter."""

import math
import sys
from types import ModuleType, SimpleNamespace

import torch_npu
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from vllm_accel.kernels.interpreter import mend_interpreter
from vllm_accel.platforms.host.interpreter import launch_as_on_a_card

# A card has 20 and 40. The interpreter runs a program for each, one after the other.
CORES = {"num_aicore": 1, "num_vectorcore": 2}


def install():
    mend_interpreter()
    launch_as_on_a_card()
    _type_comparisons()
    tl.get_element, tl.extract_slice, tl.insert_slice = _get_element, _extract_slice, _insert_slice
    # A block's size need not be a power of two.
    TritonSemantic.arange, tl.core.validate_block_shape = _arange, math.prod
    utils = SimpleNamespace(get_device_properties=lambda device: CORES)
    triton.runtime.driver.set_active(SimpleNamespace(utils=utils))
    sys.modules["torch_npu._inductor"] = torch_npu._inductor = ModuleType("torch_npu._inductor")


def _type_comparisons():
    """The interpreter gives a comparison its operands' type, and then splats it as a float."""
    original = InterpreterBuilder.binary_op

    def binary_op(builder, lhs, rhs, op):
        result = original(builder, lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = binary_op


def _arange(semantic, start, end, *, ret_ty=None):
    handle = semantic.builder.create_make_range(None, start, end)
    return tl.tensor(handle, tl.block_type(tl.int32, [end - start]))


def _get_element(tensor, index):
    element = tensor.handle.data[tuple(map(_number, index))]
    return tl.tensor(TensorHandle(element.reshape(1), tensor.dtype), tensor.dtype)


def _extract_slice(tensor, offsets, sizes, strides):
    return _block(tensor.handle.data[_slices(offsets, sizes, strides)].copy(), tensor.dtype)


def _insert_slice(tensor, part, offsets, sizes, strides):
    data = tensor.handle.data.copy()
    data[_slices(offsets, sizes, strides)] = part.handle.data
    return _block(data, tensor.dtype)


def _block(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _slices(*columns):
    rows = (map(_number, row) for row in zip(*columns, strict=True))
    return tuple(slice(start, start + size * stride, stride) for start, size, stride in rows)


def _number(value):
    return value.handle.data.item() if isinstance(value, tl.tensor) else int(value)
