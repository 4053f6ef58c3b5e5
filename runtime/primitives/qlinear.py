"""Operations from 8-bit codes to 8-bit codes whose rounding no composition reproduces.

The operands are each input's (codes, scale, zero point), then the output's scale and zero point.
The order of the float32 operations is ONNX Runtime's on x86: see docs/arithmetic.md.
"""

import math

import numpy as np

from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, FLOAT64, INT32, INT64, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, check_dtype, check_rank, common_dtype
from quantir.runtime.ir.types import (
    Ints,
    Shape,
    TensorType,
    broadcast_shapes,
    check_broadcasts_to,
)
from quantir.runtime.primitives.pooling import fold_windows, pool_shape, window_counts
from quantir.runtime.primitives.quantization import dequantize, round_and_saturate
from quantir.runtime.primitives.reduction import reduced_shape
from quantir.runtime.primitives.special import fma
from quantir.runtime.primitives.window import Window


def _result_type(operands: tuple[Value, ...], shape: Shape | None, scalars: bool) -> TensorType:
    *inputs, scale, zero_point = operands
    for codes, offset in zip(inputs[::3], inputs[2::3], strict=True):
        common_dtype(codes, offset)
    for factor, offset in (*zip(inputs[1::3], inputs[2::3], strict=True), (scale, zero_point)):
        check_dtype(factor, [FLOAT32], "a scale")
        check_dtype(offset, EIGHT_BIT, "a zero point")
        for parameter in (factor, offset):
            if scalars:
                check_rank(parameter, 0, "a scale or zero point")
            check_broadcasts_to(parameter.shape, shape, "a scale or zero point")
    return TensorType(zero_point.dtype, shape)


def _binary_type(*operands: Value) -> TensorType:
    return _result_type(operands, broadcast_shapes(operands[0].shape, operands[3].shape), False)


def swaps_addends(a: Ints, b: Ints) -> bool:
    """Whether ONNX Runtime's broadcasting loop takes the addends of these shapes in reverse."""
    trailing = zip(reversed(a or (1,)), reversed(b or (1,)), strict=False)
    return next((first == 1 for first, second in trailing if max(first, second) > 1), True)


def add_coefficients(
    a_scale: Array, a_zero: Array, b_scale: Array, b_zero: Array, scale: Array, zero: Array
) -> tuple[Array, Array, Array]:
    """(ra, rb, k), for which the sum's code is `round(fma(a, ra, fma(b, rb, k)))`."""
    a_ratio, b_ratio = np.asarray(a_scale / scale), np.asarray(b_scale / scale)
    shift = fma(a_ratio, a_zero.astype(FLOAT32), b_ratio * b_zero.astype(FLOAT32))
    return a_ratio, b_ratio, np.asarray(zero.astype(FLOAT32) - shift)


def quantized_add(*operands: Array) -> Array:
    first, second, zero_point = operands[:3], operands[3:6], operands[7]
    if swaps_addends(first[0].shape, second[0].shape):
        first, second = second, first
    a_ratio, b_ratio, offset = add_coefficients(*first[1:], *second[1:], *operands[6:])
    total = fma(first[0].astype(FLOAT32), a_ratio, fma(second[0].astype(FLOAT32), b_ratio, offset))
    return round_and_saturate(total, 0, zero_point.dtype)


QUANTIZED_ADD = Primitive("quantized_add", _binary_type, quantized_add)


def _quantized_mul(*operands: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = operands
    products = (a.astype(INT32) - a_zero) * (b.astype(INT32) - b_zero)
    scaled = products.astype(FLOAT32) * ((a_scale * b_scale) / scale)
    return round_and_saturate(scaled + zero_point.astype(FLOAT32), 0, zero_point.dtype)


QUANTIZED_MUL = Primitive("quantized_mul", _binary_type, _quantized_mul)


def _mean_type(*operands: Value, axes: Ints) -> TensorType:
    return _result_type(operands, reduced_shape(operands[0].shape, axes, True), False)


def _quantized_mean(
    x: Array, x_scale: Array, x_zero: Array, scale: Array, zero_point: Array, *, axes: Ints
) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    sums = x.sum(axes, INT64, keepdims=True) - count * x_zero.astype(INT64)
    scaled = sums.astype(FLOAT32) * (x_scale / (scale * np.float32(count)))
    return round_and_saturate(scaled, zero_point, zero_point.dtype)


QUANTIZED_MEAN = Primitive("quantized_mean", _mean_type, _quantized_mean)


def _average_pool_type(*operands: Value, window: Window, count_pads: bool) -> TensorType:
    return _result_type(operands, pool_shape(operands[0], window), True)


def _quantized_average_pool(*operands: Array, window: Window, count_pads: bool) -> Array:
    x, x_scale, x_zero, scale, zero_point = operands
    sizes = x.shape[2:]
    if window.kernel == sizes and not any(e.before or e.after for e in window.extents(sizes)):
        return _quantized_mean(*operands, axes=tuple(range(2, x.ndim)))
    sums = fold_windows(dequantize(x, x_scale, x_zero), window, np.add, 0)
    # Unlike float AveragePool, counting the padding counts an overhang too.
    counts = math.prod(window.kernel) if count_pads else window_counts(window, sizes, False)
    scaled = sums / np.asarray(counts, FLOAT32) / scale
    return round_and_saturate(scaled + zero_point.astype(FLOAT32), 0, zero_point.dtype)


QUANTIZED_AVERAGE_POOL = Primitive(
    "quantized_average_pool", _average_pool_type, _quantized_average_pool
)


def _softmax_type(*operands: Value, axis: int) -> TensorType:
    operands[0].dim(axis)  # checks the axis
    return _result_type(operands, operands[0].shape, True)


def _quantized_softmax(
    x: Array, x_scale: Array, x_zero: Array, scale: Array, zero_point: Array, *, axis: int
) -> Array:
    if x.size == 0:
        return np.empty(x.shape, zero_point.dtype)
    # The powers are lifted as far as a row's sum allows, so that small ones do not underflow.
    headroom = np.float32(math.log(np.finfo(FLOAT32).max / np.float32(x.shape[axis])))
    lift = max(0.0, float(headroom) - 5) / x_scale.astype(FLOAT64)
    table = np.exp((lift - np.arange(256)) * x_scale.astype(FLOAT64)).astype(FLOAT32)
    powers = table[x.max(axis, keepdims=True).astype(INT32) - x]
    totals = powers.cumsum(axis, FLOAT32).take([-1], axis)  # cumsum adds from left to right
    levels = np.floor(np.float32(1) / scale)
    return round_and_saturate(
        powers.astype(FLOAT64) * levels / totals, zero_point, zero_point.dtype
    )


QUANTIZED_SOFTMAX = Primitive("quantized_softmax", _softmax_type, _quantized_softmax)
