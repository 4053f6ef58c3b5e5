"""Normalizations and softmaxes that are precise enough for 16-bit codes.

They need only int32 sums, products and divisions, which TFLite Micro and TOSA both have.
"""

import math

import numpy as np

from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder, by_decomposition
from quantir.runtime.ir.dtypes import INT8, INT16, INT32, INT64, Array, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype
from quantir.runtime.ir.types import (
    Ints,
    TensorType,
    broadcast_shapes,
    normalize_axes,
    shapes_conflict,
)
from quantir.runtime.primitives.reduction import NORMALIZE, SOFTMAX, Reduction

ONE = 2**30
_DIGIT = 2**15  # the product of two such digits fits int32
LONGEST_AXIS, MOST_ELEMENTS = _DIGIT, 2**22
LARGEST_EPSILON = ONE // 2
SHARE_BITS = 29
"""After the point, in the results of `wide_softmax`."""
_LOG_BITS, _LOG_RUN = 26, 2**20


def _digits(b: Builder, x: Value, base: int = _DIGIT) -> tuple[Value, Value]:
    high = b.div(x, base)
    return high, b.sub(x, b.mul(high, base))


def _mul_high_type(a: Value, b: Value) -> TensorType:
    for factor in (a, b):
        check_dtype(factor, [INT32], "a factor")
    return TensorType(INT32, broadcast_shapes(a.shape, b.shape))


def _mul_high(a: Array, b: Array) -> Array:
    product = a.clip(-ONE, ONE).astype(INT64) * b.clip(-ONE, ONE)
    return np.asarray(np.sign(product) * (np.abs(product) >> 30), INT32)


def _decompose_mul_high(b: Builder, *factors: Value) -> Value:
    return _times(b, *(b.clamp(x, -ONE, ONE) for x in factors))


def _times(b: Builder, first: Value, second: Value | int) -> Value:
    """`mul_high` of factors that need no clamp."""
    (a_high, a_low), (b_high, b_low) = (_digits(b, b.like(x, first)) for x in (first, second))
    middle = b.add(b.mul(a_high, b_low), b.mul(a_low, b_high))
    middle = b.add(middle, b.div(b.mul(a_low, b_low), _DIGIT))
    return b.add(b.mul(a_high, b_high), b.div(middle, _DIGIT))


MUL_HIGH = Primitive(
    "mul_high",
    _mul_high_type,
    _mul_high,
    decompose=_decompose_mul_high,
    traits=Trait.ELEMENTWISE | Trait.COMMUTATIVE,
    accuracy=Accuracy.EXACT,
    meaning="`a * b / 2^30`, rounded towards zero. Each factor is first held within ±2^30.",
)


def _normalized(b: Builder, x: Value) -> tuple[Value, Value]:
    """A whole factor that takes `x` to between 2^29 and 2^30, and their product."""
    factor = b.div(ONE, x)
    return factor, b.mul(x, factor)


def _reciprocal(b: Builder, x: Value, least: int) -> Value:
    """`2^29 * least / x` for an `x` from `least` to 2^30: a division, and one step of Newton's."""
    factor, large = _normalized(b, b.clamp(x, least))
    rough = b.mul(b.div(ONE, b.add(b.div(large, _DIGIT), 1)), _DIGIT // 2)
    error = b.mul(b.sub(ONE // 2, _times(b, rough, large)), 2)
    return _times(b, b.add(rough, _times(b, rough, error)), b.mul(factor, least))


def _mean(b: Builder, x: Value, axes: Ints) -> Value:
    """Along one axis at a time. The remainders are summed apart, so nothing overflows."""
    for axis in (axis for axis in axes if x.size(axis) > 1):
        parts = _digits(b, x, count := x.size(axis))
        whole, rests = (b.reduce(part, Reduction.SUM, [axis], keepdims=True) for part in parts)
        x = b.add(whole, b.div(rests, count))
    return x


def _extreme(b: Builder, x: Value, kind: Reduction, axes: Ints) -> Value:
    return b.cast(b.reduce(x, kind, axes, keepdims=True), INT32)


def normalized_bits(count: int) -> int:
    """After the point, in the results of `integer_normalize`."""
    return 27 - (count.bit_length() + 1) // 2


def _normalize_type(x: Value, *, axes: Ints, epsilon: float, center: bool) -> TensorType:
    check_dtype(x, [INT16, INT8], "the input")
    lengths = [x.size(axis) for axis in normalize_axes(axes, x.rank)]
    if (
        not (0 < min(lengths, default=0) <= max(lengths) <= LONGEST_AXIS)
        or math.prod(lengths) > MOST_ELEMENTS
    ):
        raise ModelError(f"cannot normalize axes of {lengths} elements in 32 bits")
    if not 0 <= epsilon <= LARGEST_EPSILON:
        raise ModelError(f"epsilon={epsilon} must be from 0 to 2^29")
    return TensorType(INT32, x.shape)


def _decompose_normalize(
    b: Builder, x: Value, *, axes: Ints, epsilon: float, center: bool
) -> Value:
    # A row's gain does not change its result, so each is first amplified to fill 16 bits.
    codes, axes = b.cast(x, INT32), normalize_axes(axes, x.rank)
    low, high = (_extreme(b, x, kind, axes) for kind in (Reduction.MIN, Reduction.MAX))
    if center:
        middle = b.div(b.add(low, high), 2)
        codes, low, high = (b.sub(each, middle) for each in (codes, low, high))
    most = min(int(math.sqrt(LARGEST_EPSILON / max(epsilon, 1e-9))), _DIGIT)
    peak = b.clamp(b.sub(0, low), b.clamp(high, 1))
    gain = b.clamp(b.div(_DIGIT, peak), None, most)
    loud = b.mul(codes, gain)

    variance, deviations = _mean(b, b.mul(loud, loud), axes), b.mul(loud, _DIGIT // 2)
    if center:
        mean = _mean(b, deviations, axes)
        deviations = b.sub(deviations, mean)
        variance = b.sub(variance, _times(b, b.mul(mean, 2), b.mul(mean, 2)))
    room = ONE // most**2
    floor = _times(b, b.mul(b.mul(gain, gain), room), round(epsilon * ONE / room))

    bits = normalized_bits(math.prod(map(x.size, axes)))
    root = _root(b, b.clamp(b.add(variance, floor), 1), 27 - bits)
    return _times(b, deviations, _reciprocal(b, root, 2 ** (bits + 1)))


def _root(b: Builder, x: Value, halvings: int) -> Value:
    """`2^14 * sqrt(x)` by Heron's method, if the root is at least 2^(14 - halvings)."""
    root = b.like(_DIGIT, x)
    for _ in range(halvings + 5):
        root = b.div(b.add(b.add(root, b.div(x, root)), 1), 2)
    rest = b.sub(x, b.mul(root, root))
    return b.add(b.mul(root, _DIGIT // 2), b.div(b.mul(rest, _DIGIT // 4), root))


INTEGER_NORMALIZE = Primitive(
    "integer_normalize",
    _normalize_type,
    by_decomposition(_decompose_normalize),
    decompose=_decompose_normalize,
    traits=Trait.ANY_ORDER,
    base=NORMALIZE,
    axes=("axes",),
    accuracy=Accuracy.EXACT,
    meaning="`normalize` of integers in 32-bit fixed point. Over n elements the result has"
    " `26 - floor(log4(n))` bits after the point.",
)


def byte_exponentials(scale: float) -> Array:
    """`2^30 * exp(-n * scale)` for each low byte of n, and then for each high byte."""
    steps = np.outer([1, 256], np.arange(256)).ravel()
    return np.asarray(np.rint(ONE * np.exp(-scale * steps)), INT32)


def log_bits(scale: float, dtype: DType) -> int:
    """After the point, in the logarithms of `wide_softmax`."""
    widest = 256**dtype.itemsize * scale + math.log(LONGEST_AXIS)
    return min(math.floor(30 - math.log2(widest)), _LOG_BITS)


def _softmax_type(
    x: Value, exponentials: Value, *, axis: int, longest: int, log: bool, x_scale: float
) -> TensorType:
    check_dtype(x, [INT8, INT16], "the input")
    check_dtype(exponentials, [INT32], "the exponentials")
    check_choice("longest", longest, [2**bits for bits in range(16)])
    if shapes_conflict(exponentials.shape, (512,)) or not 0 < x_scale < 2**13:
        raise ModelError("wide_softmax takes 512 exponentials, and a scale below 2^13")
    if isinstance(length := x.dim(axis), int) and length > longest:
        raise ModelError(f"rows of {length} codes are longer than {longest}")
    return TensorType(INT32, x.shape)


def _decompose_softmax(
    b: Builder, x: Value, table: Value, *, axis: int, longest: int, log: bool, x_scale: float
) -> Value:
    below = b.sub(_extreme(b, x, Reduction.MAX, (axis,)), b.cast(x, INT32))
    if x.dtype == INT8:
        powers = b.gather(table, below, 0)
    else:
        high, low = _digits(b, below, 256)
        powers = _times(b, b.gather(table, low, 0), b.gather(table, b.add(high, 256), 0))
    parts = _digits(b, powers, longest)
    whole, rests = (b.reduce(part, Reduction.SUM, [axis], keepdims=True) for part in parts)
    total = b.add(whole, b.div(rests, longest))
    if not log:
        return _times(b, powers, _reciprocal(b, total, ONE // longest))
    bits, levels = log_bits(x_scale, x.dtype), 256**x.dtype.itemsize
    distances = _times(b, b.mul(below, ONE // levels), round(x_scale * levels * 2**bits))
    logarithms = b.div(_logarithm(b, total, longest), 2 ** (_LOG_BITS - bits))
    return b.sub(b.sub(0, logarithms), distances)


def _logarithm(b: Builder, total: Value, longest: int) -> Value:
    """Of `total * longest / 2^30`, which is at least 1: two look-ups and a tangent."""

    def looked_up(index: Value, count: int, unit: float) -> Value:
        logarithms = np.log(np.arange(count + 1).clip(1) * unit)
        return b.gather(b.constant(np.rint(logarithms * 2**_LOG_BITS), INT32), index, 0)

    factor, large = _normalized(b, b.clamp(total, ONE // longest))
    index, rest = _digits(b, large, _LOG_RUN)
    tangent = b.div(b.mul(rest, 2**_LOG_BITS // _LOG_RUN), index)
    whole = b.add(looked_up(index, ONE // _LOG_RUN, _LOG_RUN / ONE), tangent)
    return b.sub(whole, looked_up(factor, longest, 1 / longest))


WIDE_SOFTMAX = Primitive(
    "wide_softmax",
    _softmax_type,
    by_decomposition(_decompose_softmax),
    decompose=_decompose_softmax,
    traits=Trait.ANY_ORDER,
    base=SOFTMAX,
    axes=("axis",),
    accuracy=Accuracy.EXACT,
    meaning="`softmax` of codes in 32-bit fixed point, with 29 bits after the point, or its `log`"
    " with as many as `x_scale` leaves. A row has at most `longest` codes, a power of two.",
)
