"""Makes Triton's interpreter several times faster, with the same results.

It spends most of its time working out the type of each operator's result. Here it does so once for
each pair of operand types, and NumPy alone does the later ones. On that first call both compute
the result, and must agree. Only booleans, 32 and 64-bit integers, float32 and pointers go this way.
"""

import numpy as np

INTEGERS = {"int32": np.int32, "int64": np.int64}
ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
COMPARISONS |= {"eq": np.equal}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or}
# Triton's division rounds towards zero, as C's does.
DIVISIONS = {"floordiv": lambda a, b: (a - np.fmod(a, b)) // b, "mod": np.fmod}
OPERATORS = {
    np.bool_: BITWISE,
    np.int32: ARITHMETIC | COMPARISONS | BITWISE | DIVISIONS,
    np.int64: ARITHMETIC | COMPARISONS | BITWISE | DIVISIONS,
    np.float32: ARITHMETIC | COMPARISONS | {"truediv": np.divide},
}


def install(interpreter):
    """Call with the module `triton.runtime.interpreter`."""
    for name in {name for table in OPERATORS.values() for name in table}:
        _shorten_operator(interpreter, name, reflected=False)
        if name in ARITHMETIC:
            _shorten_operator(interpreter, name, reflected=True)
    _remember_shapes(interpreter.tl.tensor)
    numpy_type, known = interpreter._get_np_dtype, {}

    def remembered(triton_type):
        if triton_type.name not in known:
            known[triton_type.name] = numpy_type(triton_type)
        return known[triton_type.name]

    interpreter._get_np_dtype = remembered


def _remember_shapes(tensor):
    build, known = tensor.__init__, {}

    def init(self, handle, type):
        if (fields := known.get(type.name)) is None:
            build(self, handle, type)
            known[type.name] = dict(vars(self))
        else:
            vars(self).update(fields, handle=handle, type=type)

    tensor.__init__ = init


def _shorten_operator(interpreter, name, reflected):
    tl, Handle = interpreter.tl, interpreter.TensorHandle
    method = f"__{'r' * reflected}{name}__"
    original, known = getattr(tl.tensor, method), {}

    def describe(operand):
        """A mask may be held as integers, so a tensor's type alone does not settle the result."""
        if type(operand) is tl.tensor and type(handle := operand.handle) is Handle:
            return operand.type.name, handle.dtype.name, handle.data.dtype
        if type(operand) is float or (type(operand) is int and abs(operand) < 2**31):
            return type(operand)
        return None

    def operator(self, other, _semantic=None):
        semantic = _semantic or interpreter.interpreter_semantic
        value = other.value if type(other) is tl.constexpr else other
        left, right = describe(self), describe(value)
        if not (left and right):
            return original(self, other, _semantic=semantic)
        key, value = (left, right), value.handle.data if type(value) is tl.tensor else value
        compute, first = known.get(key, (None, None))
        if compute:
            handle = Handle(compute(self.handle.data, value), first.handle.dtype)
            return tl.tensor(handle, first.type)
        result = original(self, other, _semantic=semantic)
        if key not in known:
            kind = other.dtype.name if type(other) is tl.tensor else type(value).__name__
            if compute := _in_numpy(name, reflected, self.dtype, kind):
                quick = compute(self.handle.data, value)
                if quick.dtype == result.handle.data.dtype:
                    np.testing.assert_array_equal(quick, result.handle.data, strict=True)
                else:
                    compute = None
            known[key] = compute, result
        return result

    operator.original = original
    setattr(tl.tensor, method, operator)


def _in_numpy(name, reflected, left, right):
    """Return the function of both operands' data, or None to leave these types to Triton."""
    if left.is_ptr():
        if name != "add" or right not in (*INTEGERS, "int"):
            return None
        size = np.uint64(max(1, left.element_ty.primitive_bitwidth // 8))
        return lambda pointer, offset: pointer + size * np.asarray(offset).astype(np.uint64)
    kinds = {left.name, right}
    if left.name in INTEGERS and kinds <= {*INTEGERS, "int"}:
        common = np.int64 if "int64" in kinds else np.int32
    elif left.name == "fp32" and right in ("fp32", "float", "int"):
        common = np.float32
    elif kinds == {"int1"}:
        common = np.bool_
    else:
        return None
    if not (function := OPERATORS[common].get(name)):
        return None
    if reflected:
        return lambda a, b: function(np.asarray(b, common), np.asarray(a, common))
    return lambda a, b: function(np.asarray(a, common), np.asarray(b, common))
