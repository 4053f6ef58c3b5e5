"""Conversions between element types."""

import ml_dtypes

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT64, UINT8, DType
from quantir.runtime.ir.graph import Value

_MANTISSA = 2**52
_ROUNDING_OFFSETS = {"up": _MANTISSA - 1, "nearest": _MANTISSA // 2, "down": 0}
_E8M0_NAN = 255


def _power_of_two(b: Builder, x: Value, saturate: int, round_mode: str) -> Value:
    """A float64's exponent, after an offset to its mantissa has carried into it, or has not."""
    check_choice("round_mode", round_mode, tuple(_ROUNDING_OFFSETS))
    magnitude = b.emit(p.ABS, b.cast(x, FLOAT64))
    clamped = b.clamp(magnitude, 2.0**-127, 2.0**127)
    bits = b.add(b.emit(p.BITCAST, clamped, dtype=INT64), _ROUNDING_OFFSETS[round_mode])
    code = b.sub(b.div(bits, _MANTISSA), 1023 - 127)  # the biases of the two exponents
    representable = b.equal(clamped, clamped if saturate else magnitude)
    code = b.cast(b.where(representable, code, _E8M0_NAN), UINT8)
    return b.emit(p.BITCAST, code, dtype=FLOAT8_E8M0)


def _cast(b: Builder, x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == FLOAT8_E8M0:
        return _power_of_two(b, x, saturate, round_mode)
    if saturate and dtypes.is_float(dtype) and dtypes.bit_width(dtype) == 8:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = b.clamp(x if x.dtype == FLOAT64 else b.cast(x, FLOAT32), -largest, largest)
    return b.cast(x, dtype)


@converter("Cast", versions=(6, 9, 13, 19, 21, 23, 24, 25, 28))
def cast(b: Builder, x: Value, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(b, x, dtypes.from_onnx(to), saturate, round_mode)


@converter("CastLike", versions=(15, 19, 21, 23, 24, 25))
def cast_like(
    b: Builder, x: Value, target: Value, /, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _cast(b, x, target.dtype, saturate, round_mode)


@converter("BitCast", versions=(26,))
def bit_cast(b: Builder, x: Value, /, *, to: int) -> Value:
    return b.emit(p.BITCAST, x, dtype=dtypes.from_onnx(to))
