"""What QONNX's operators have in common: their domains, operand types and rounding modes."""

import math
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, INDEX_TYPES
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype

DOMAINS = ("qonnx.custom_op.general", "onnx.brevitas", "finn.custom_op.general")

Rounding: TypeAlias = Callable[[Builder, Value], Value]
_Function = TypeVar("_Function", bound=Callable[..., Value])


def qonnx_converter(op_type: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        for domain in DOMAINS:
            converter(op_type, versions=(1, 2), domain=domain)(function)
        return function

    return register


def check_float32(*values: Value) -> None:
    for value in values:
        check_dtype(value, [FLOAT32], value.label)


def as_float32(b: Builder, *values: Value) -> list[Value]:
    """Zero points and bit widths, which may be stored as integers."""
    for value in values:
        check_dtype(value, [FLOAT32, *INDEX_TYPES], value.label)
    return [b.cast(value, FLOAT32) for value in values]


def exp2(b: Builder, exponent: Value) -> Value:
    return b.binary(p.POW, 2, exponent)


def log2(b: Builder, x: Value) -> Value:
    """Through float64, so that a power of two gives an integer."""
    return b.cast(b.div(b.emit(p.LOG, b.cast(x, FLOAT64)), math.log(2)), x.dtype)


def half_even(b: Builder, x: Value) -> Value:
    return b.emit(p.ROUND, x)


def _floor(b: Builder, x: Value) -> Value:
    return b.emit(p.FLOOR, x)


def _ceil(b: Builder, x: Value) -> Value:
    return b.emit(p.CEIL, x)


def _of_magnitude(rounding: Rounding) -> Rounding:
    return lambda b, x: b.mul(b.emit(p.SIGN, x), rounding(b, b.emit(p.ABS, x)))


_ROUNDINGS: dict[str, Rounding] = {
    "ROUND": half_even,
    "HALF_EVEN": half_even,
    "FLOOR": _floor,
    "CEIL": _ceil,
    "UP": _of_magnitude(_ceil),
    "DOWN": _of_magnitude(_floor),
    "ROUND_TO_ZERO": _of_magnitude(_floor),  # Brevitas's name for DOWN
    "HALF_UP": _of_magnitude(lambda b, x: _floor(b, b.add(x, 0.5))),
    "HALF_DOWN": _of_magnitude(lambda b, x: _ceil(b, b.sub(x, 0.5))),
}


def rounding_named(mode: str) -> Rounding:
    check_choice("rounding_mode", mode.upper(), list(_ROUNDINGS))
    return _ROUNDINGS[mode.upper()]
