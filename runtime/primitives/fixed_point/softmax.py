"""Softmax and its kin in 32-bit fixed point, with the roundings of TFLite Micro and CMSIS-NN.

A name such as Q5 is a number with that many bits before the point, and a sign, in 32 bits.
"""

import math

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder, by_decomposition
from quantir.runtime.ir.dtypes import INT8, INT16, INT32, INT64, Array, DType, integer_range
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype
from quantir.runtime.ir.types import TensorType, shapes_conflict
from quantir.runtime.primitives.fixed_point.rescaling import multiplier_and_shift, write_shift
from quantir.runtime.primitives.reduction import SOFTMAX, Reduction

_ONE = 2**31  # in Q0, which holds every number below it
_SUM_BITS = 12
SHORT_ROW = 1 << _SUM_BITS
"""Up to this length, the rounding of a row's sum costs no more than a step."""


def _q0(number: float) -> int:
    return round(number * _ONE)


def _times(a: int, b: int) -> int:
    return (a * b + _ONE // 2) >> 31


def _halved(a: int, times: int) -> int:
    return (a + (1 << times - 1) - (a < 0)) >> times


def _exp(argument: int, bits: int = 5) -> int:
    """From a negative Q`bits` to Q0: a series around -1/8, times a factor for each quarter."""
    quarters, rest = divmod(argument, 1 << 29 - bits)
    x = (rest << bits) - _q0(1 / 8)
    square = _times(x, x)
    higher = _halved(_times(square, square), 2) + _times(square, x)
    series = x + _halved(_times(higher, _q0(1 / 3)) + square, 1)
    result = _q0(math.exp(-1 / 8)) + _times(_q0(math.exp(-1 / 8)), series)
    for bit in range(7):
        if (-1 - quarters) >> bit & 1:
            result = _times(result, _q0(math.exp(-(2**bit) / 4)))
    return result


def _twice_over_one_plus(x: int) -> int:
    """`2 / (1 + x)`, from Q0 to Q2, by Newton's method."""
    half = (x + _ONE) // 2
    inverse = _q0(48 / 17 / 4) + _times(half, _q0(-32 / 17 / 4))
    for _ in range(3):
        inverse += 4 * _times(inverse, _ONE // 4 - _times(half, inverse))
    return inverse


def logistic_in_q0(x: int) -> int:
    """Of a Q4."""
    above = min(2 * _twice_over_one_plus(_exp(-abs(x), 4)), _ONE - 1) if x else _ONE // 2
    return above if x >= 0 else _ONE - 1 - above


def tanh_in_q0(x: int) -> int:
    """Of a Q4."""
    size = min(4 * _twice_over_one_plus(_exp(-abs(x))) - _ONE, _ONE - 1) if x else 0
    return size if x >= 0 else -size


def exponentials(scale: float) -> Array:
    """`exp(-n * scale)` in Q0, for the code n steps below a row's largest."""
    multiplier, shift = map(int, multiplier_and_shift(min(scale * 2**26, _ONE - 1)))
    left = 31 - shift
    arguments = (_times(-n << left, multiplier) for n in range(1, min(31 << 26 >> left, 255) + 1))
    entries = [_ONE - 1, *map(_exp, arguments)]
    return np.pad(np.array(entries, INT32), (0, 256 - len(entries)))


def sum_error(scale: float, length: int) -> float:
    """The largest relative error of a row's sum: one code stands out, and the others are equal."""
    terms = np.floor(exponentials(scale) / 2**_SUM_BITS + 0.5) * (2**_SUM_BITS / _ONE)
    ours, exact = (1 + max(length - 1, 0) * x for x in (terms, np.exp(-scale * np.arange(256))))
    return float(np.abs(exact / ours - 1).max())


def _softmax_type(
    x: Value, exponentials: Value, *, axis: int, dtype: DType, x_scale: float, x_zero_point: int
) -> TensorType:
    check_dtype(x, [INT8], "the input")
    check_dtype(exponentials, [INT32], "the exponentials")
    if dtype not in (INT8, INT16) or shapes_conflict(exponentials.shape, (256,)):
        raise ModelError("integer_softmax takes 256 exponentials, and gives int8 or int16")
    x.dim(axis)  # checks the axis
    return TensorType(dtype, x.shape)


def _decompose_softmax(
    b: Builder, x: Value, table: Value, *, axis: int, dtype: DType, **_: float
) -> Value:
    def times(first: Value, second: Value | int) -> Value:
        return write_shift(b, b.add(b.mul(first, second), _ONE // 2), _ONE)

    codes = b.cast(x, INT32)
    below = b.sub(b.reduce(codes, Reduction.MAX, [axis], keepdims=True), codes)
    powers = b.gather(b.cast(table, INT64), below, 0)
    terms = b.div(b.add(powers, 1 << _SUM_BITS - 1), 1 << _SUM_BITS)
    total = b.reduce(terms, Reduction.SUM, [axis], keepdims=True)

    # The total is a power of two times a number from 1 to 2, which Newton's method inverts in Q2.
    thresholds = b.constant(2 ** np.arange(32 - _SUM_BITS, 43), INT64)
    passed = b.cast(b.less(thresholds, b.add(b.unsqueeze(total, [-1]), 1)), INT64)
    power = b.gather(
        b.constant(2 ** np.arange(24), INT64), b.reduce(passed, Reduction.SUM, [-1]), 0
    )
    half = b.div(b.mul(total, 1 << _SUM_BITS - 1), power)
    inverse = b.add(times(half, _q0(-32 / 17 / 4)), _q0(48 / 17 / 4))
    for _step in range(3):
        error = b.sub(_ONE // 4, times(half, inverse))
        inverse = b.add(inverse, b.mul(times(inverse, error), 4))
    shares = times(powers, b.clamp(b.mul(inverse, 2), None, _ONE - 1))

    low, high = integer_range(dtype)
    step = b.mul(power, _ONE // (high + 1 - low))
    levels = b.div(b.add(shares, b.div(step, 2)), step)
    return b.cast(b.clamp(b.add(levels, low), None, high), dtype)


INTEGER_SOFTMAX = Primitive(
    "integer_softmax",
    _softmax_type,
    by_decomposition(_decompose_softmax),
    decompose=_decompose_softmax,
    traits=Trait.ANY_ORDER,
    base=SOFTMAX,
    axes=("axis",),
    accuracy=Accuracy.EXACT,
    meaning="`exponentials[max(x) - x]` over their sum along `axis`, in fixed point, with 0 as the"
    " lowest code of `dtype` and 1 just past the highest. `x_scale` and `x_zero_point` only say"
    " what the codes stand for.",
)
