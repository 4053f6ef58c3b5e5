"""Arithmetic, comparison and logic, element by element, with numpy's broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.runtime.errors import InputError, ModelError
from quantir.runtime.ir.dtypes import BOOL, FLOAT_TYPES, Array, DType, is_integer, widened
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, check_dtype, common_dtype
from quantir.runtime.ir.types import TensorType, broadcast_shapes
from quantir.runtime.primitives.special import erf, rational_sigmoid, sigmoid

ELEMENTWISE: set[Primitive] = set()
"""Primitives whose result at one position depends only on the operands at that position."""


def _is_real(dtype: DType) -> bool:
    return dtype in FLOAT_TYPES


def _is_number(dtype: DType) -> bool:
    return dtype.kind in "iu" or _is_real(dtype)


def _is_bits(dtype: DType) -> bool:
    return dtype.kind in "iub"


def _is_ordered(dtype: DType) -> bool:
    return dtype == BOOL or _is_number(dtype)


def _elementwise(
    name: str,
    compute: Callable[..., Any],
    accepts: Callable[[DType], bool] = _is_number,
    result: DType | None = None,
) -> Primitive:
    def infer(*operands: Value) -> TensorType:
        dtype = common_dtype(*operands)
        if not accepts(dtype):
            raise ModelError(f"{name} does not take operands of type {dtype}")
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return TensorType(dtype if result is None else result, shape)

    primitive = Primitive(name, infer, compute)
    ELEMENTWISE.add(primitive)
    return primitive


def _real_function(name: str, function: Callable[[Array], Any]) -> Primitive:
    return _elementwise(name, lambda x: function(widened(x)).astype(x.dtype, copy=False), _is_real)


def _check_divisor(b: Array) -> None:
    if is_integer(b.dtype) and not b.all():
        raise InputError("integer division by zero")


def _divide(a: Array, b: Array) -> Any:
    if not is_integer(a.dtype):
        return np.divide(a, b)
    _check_divisor(b)
    return (a - np.fmod(a, b)) // b  # toward zero, as in C


def _remainder(function: np.ufunc) -> Callable[[Array, Array], Any]:
    def compute(a: Array, b: Array) -> Any:
        _check_divisor(b)
        return function(a, b)

    return compute


def _power(base: Array, exponent: Array) -> Any:
    if not is_integer(base.dtype):
        return np.power(base, exponent)
    # A negative power is a fraction, and truncates to zero unless the base is 1 or -1.
    magnitude = np.power(base, np.abs(exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), base.dtype.type(0), magnitude)


ADD = _elementwise("add", np.add)
SUB = _elementwise("sub", np.subtract)
MUL = _elementwise("mul", np.multiply)
DIV = _elementwise("div", _divide)
POW = _elementwise("pow", _power)
MOD = _elementwise("mod", _remainder(np.mod))  # takes the divisor's sign
FMOD = _elementwise("fmod", _remainder(np.fmod))  # takes the dividend's sign
MIN = _elementwise("min", np.minimum)
MAX = _elementwise("max", np.maximum)
NEG = _elementwise("neg", np.negative)
ABS = _elementwise("abs", np.abs)
SIGN = _elementwise("sign", np.sign)

EQUAL = _elementwise("equal", np.equal, _is_ordered, BOOL)
LESS = _elementwise("less", np.less, _is_number, BOOL)
LESS_EQUAL = _elementwise("less_equal", np.less_equal, _is_number, BOOL)

AND = _elementwise("and", np.bitwise_and, _is_bits)
OR = _elementwise("or", np.bitwise_or, _is_bits)
XOR = _elementwise("xor", np.bitwise_xor, _is_bits)
NOT = _elementwise("not", np.invert, _is_bits)
SHIFT_LEFT = _elementwise("shift_left", np.left_shift, lambda dtype: dtype.kind in "iu")
SHIFT_RIGHT = _elementwise("shift_right", np.right_shift, lambda dtype: dtype.kind in "iu")

FLOOR = _real_function("floor", np.floor)
CEIL = _real_function("ceil", np.ceil)
ROUND = _real_function("round", np.rint)
SQRT = _real_function("sqrt", np.sqrt)
EXP = _real_function("exp", np.exp)
EXPM1 = _real_function("expm1", np.expm1)
LOG = _real_function("log", np.log)
LOG1P = _real_function("log1p", np.log1p)
SIN = _real_function("sin", np.sin)
COS = _real_function("cos", np.cos)
TAN = _real_function("tan", np.tan)
ASIN = _real_function("asin", np.arcsin)
ACOS = _real_function("acos", np.arccos)
ATAN = _real_function("atan", np.arctan)
SINH = _real_function("sinh", np.sinh)
COSH = _real_function("cosh", np.cosh)
TANH = _real_function("tanh", np.tanh)
ASINH = _real_function("asinh", np.arcsinh)
ACOSH = _real_function("acosh", np.arccosh)
ATANH = _real_function("atanh", np.arctanh)
ERF = _real_function("erf", erf)
SIGMOID = _real_function("sigmoid", sigmoid)
RATIONAL_SIGMOID = _real_function("rational_sigmoid", rational_sigmoid)


def _where_type(condition: Value, a: Value, b: Value) -> TensorType:
    check_dtype(condition, [BOOL], "the condition")
    return TensorType(common_dtype(a, b), broadcast_shapes(condition.shape, a.shape, b.shape))


WHERE = Primitive("where", _where_type, np.where)
ELEMENTWISE.add(WHERE)
