"""Arithmetic, comparison and logic, element by element."""

from functools import reduce

import numpy as np

from quantir.op_converters.registry import converter
from quantir.op_converters.shared.precision import rounded_once
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, FLOAT_TYPES, is_float
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import Ints

_UNARY = {
    "Abs": (p.ABS, (6, 13)),
    "Acos": (p.ACOS, (7, 22)),
    "Acosh": (p.ACOSH, (9, 22)),
    "Asin": (p.ASIN, (7, 22)),
    "Asinh": (p.ASINH, (9, 22)),
    "Atan": (p.ATAN, (7, 22)),
    "Atanh": (p.ATANH, (9, 22)),
    "BitwiseNot": (p.NOT, (18,)),
    "Ceil": (p.CEIL, (6, 13)),
    "Cos": (p.COS, (7, 22)),
    "Cosh": (p.COSH, (9, 22)),
    "Erf": (p.ERF, (9, 13)),
    "Exp": (p.EXP, (6, 13)),
    "Expm1": (p.EXPM1, (29,)),
    "Floor": (p.FLOOR, (6, 13)),
    "Log": (p.LOG, (6, 13)),
    "Log1p": (p.LOG1P, (29,)),
    "Neg": (p.NEG, (6, 13)),
    "Not": (p.NOT, (1,)),
    "Round": (p.ROUND, (11, 22)),
    "Sign": (p.SIGN, (9, 13)),
    "Sin": (p.SIN, (7, 22)),
    "Sinh": (p.SINH, (9, 22)),
    "Sqrt": (p.SQRT, (6, 13)),
    "Tan": (p.TAN, (7, 22)),
}
_BINARY = {
    "Add": (p.ADD, (7, 13, 14)),
    "And": (p.AND, (7,)),
    "BitwiseAnd": (p.AND, (18,)),
    "BitwiseOr": (p.OR, (18,)),
    "BitwiseXor": (p.XOR, (18,)),
    "Div": (p.DIV, (7, 13, 14)),
    "Equal": (p.EQUAL, (7, 11, 13, 19)),
    "Less": (p.LESS, (7, 9, 13)),
    "LessOrEqual": (p.LESS_EQUAL, (12, 16)),
    "Mul": (p.MUL, (7, 13, 14)),
    "Or": (p.OR, (7,)),
    "Sub": (p.SUB, (7, 13, 14)),
    "Xor": (p.XOR, (7,)),
}


def _register_unary(op_type: str, primitive: Primitive, versions: Ints) -> None:
    @converter(op_type, versions=versions)
    def convert(b: Builder, x: Value, /) -> Value:
        return b.emit(primitive, x)


def _register_binary(op_type: str, primitive: Primitive, versions: Ints) -> None:
    @converter(op_type, versions=versions)
    def convert(b: Builder, x: Value, y: Value, /) -> Value:
        return b.emit(primitive, x, y)


def _register_variadic(op_type: str, primitive: Primitive, versions: Ints) -> None:
    @converter(op_type, versions=versions)
    def convert(b: Builder, first: Value, /, *others: Value) -> Value:
        return reduce(lambda x, y: b.emit(primitive, x, y), others, first)


for _op_type, _entry in _UNARY.items():
    _register_unary(_op_type, *_entry)
for _op_type, _entry in _BINARY.items():
    _register_binary(_op_type, *_entry)
_register_variadic("Max", p.MAX, (6, 8, 12, 13))
_register_variadic("Min", p.MIN, (6, 8, 12, 13))


@converter("Greater", versions=(7, 9, 13))
def greater(b: Builder, x: Value, y: Value, /) -> Value:
    return b.less(y, x)


@converter("GreaterOrEqual", versions=(12, 16))
def greater_or_equal(b: Builder, x: Value, y: Value, /) -> Value:
    return b.emit(p.LESS_EQUAL, y, x)


@converter("Sum", versions=(6, 8, 13))
@rounded_once
def sum_(b: Builder, first: Value, /, *others: Value) -> Value:
    return reduce(b.add, others, first)


@converter("Mean", versions=(6, 8, 13))
@rounded_once
def mean(b: Builder, first: Value, /, *others: Value) -> Value:
    return b.div(reduce(b.add, others, first), 1 + len(others))


@converter("Reciprocal", versions=(6, 13))
def reciprocal(b: Builder, x: Value, /) -> Value:
    return b.div(1, x)


@converter("Pow", versions=(7, 12, 13, 15))
def power(b: Builder, x: Value, exponent: Value, /) -> Value:
    if exponent.shape == () and exponent.scalar() == 2:
        return b.mul(x, x)
    if exponent.shape == () and exponent.scalar() == 3 and x.dtype.itemsize >= 4:
        return b.mul(b.mul(x, x), x)  # as ONNX Runtime does; the tanh form of GELU is written so
    mixed = exponent.dtype != x.dtype and (is_float(x.dtype) or is_float(exponent.dtype))
    common = FLOAT64 if mixed else x.dtype
    return b.cast(b.emit(p.POW, b.cast(x, common), b.cast(exponent, common)), x.dtype)


@converter("Mod", versions=(10, 13, 28))
def mod(b: Builder, x: Value, y: Value, /, *, fmod: int = 0) -> Value:
    return b.emit(p.FMOD if fmod else p.MOD, x, y)


@converter("BitShift", versions=(11, 28))
def bit_shift(b: Builder, x: Value, y: Value, /, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return b.emit(p.SHIFT_LEFT if direction == "LEFT" else p.SHIFT_RIGHT, x, y)


@converter("Where", versions=(9, 16))
def where(b: Builder, condition: Value, x: Value, y: Value, /) -> Value:
    return b.where(condition, x, y)


def _comparable(b: Builder, x: Value) -> Value:
    return x if x.dtype in FLOAT_TYPES else b.cast(x, FLOAT32)


@converter("IsNaN", versions=(9, 13, 20))
def is_nan(b: Builder, x: Value, /) -> Value:
    real = _comparable(b, x)
    return b.emit(p.NOT, b.equal(real, real))


@converter("IsInf", versions=(10, 20))
def is_inf(b: Builder, x: Value, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    real = _comparable(b, x)
    negative = b.equal(real, -np.inf if detect_negative else np.nan)  # nothing equals NaN
    return b.emit(p.OR, negative, b.equal(real, np.inf if detect_positive else np.nan))
