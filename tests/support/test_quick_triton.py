"""The quick operators give what Triton's own give, in type and in every bit."""

import itertools

import pytest

from tests.support.isolated import isolated


def compare_operators():
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    from tests.support.quick_triton import ARITHMETIC, OPERATORS

    def tensor(kind, shape, held_as=None):
        data = seeded.choice([0, 1, -7, 9, 2**31 - 1, -(2**31)], shape)
        data = data.astype(interpreter._get_np_dtype(kind))
        handle = interpreter.TensorHandle(data, kind)
        if held_as:  # as the interpreter spreads a scalar comparison over a block
            handle = interpreter.TensorHandle(data.astype(np.int32), held_as)
        return tl.tensor(handle, kind if shape == [1] else tl.block_type(kind, shape))

    def tensors():
        kinds = tl.int1, tl.int32, tl.int64, tl.float32, tl.pointer_type(tl.float16)
        every = [tensor(kind, shape) for kind in kinds for shape in ([1], [4], [2, 1])]
        return [*every, tensor(tl.int1, [4], held_as=tl.int32)]

    seeded, compared = np.random.default_rng(0), 0
    np.seterr(all="ignore")
    names = {*itertools.chain(*OPERATORS.values()), *(f"r{name}" for name in ARITHMETIC)}
    for name in sorted(names) * 2:  # The second round takes the quick way.
        quick = getattr(tl.tensor, f"__{name}__")
        scalars = [-3, 2**33, 0.1, -np.inf, tl.constexpr(5)]
        for left, right in itertools.product(tensors(), tensors() + scalars):
            try:
                wanted = quick.original(left, right, _semantic=interpreter.interpreter_semantic)
            except Exception:  # Triton has no such operator.
                continue
            result = quick(left, right)
            assert (result.type, result.handle.dtype) == (wanted.type, wanted.handle.dtype)
            np.testing.assert_array_equal(result.handle.data, wanted.handle.data, strict=True)
            compared += 1
    return compared


@pytest.mark.slow
@pytest.mark.every_line
def test_each_operator_equals_tritons_for_each_pair_of_types():
    assert isolated(compare_operators) > 3000
