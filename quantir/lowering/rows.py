"""Softmaxes and normalizations, and the gain and the bias that follow codes or a normalization."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from quantir.lowering.codes import MOST_STEPS
from quantir.lowering.rescaler import (
    LEAST_BITS,
    NEEDS_SIZES,
    TOO_FINE,
    Codes,
    Rescaler,
    operands_of,
    quantized,
    real,
)
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, INT8, INT16, INT32, Array, integer_range
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Pattern, constant, rule, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.ir.types import static_shape
from quantir.runtime.passes.qdq.moves import collapsed, moved, on_codes
from quantir.runtime.passes.qdq.requantizing import stored
from quantir.runtime.passes.qdq.stored import real_numbers
from quantir.runtime.primitives.fixed_point import rows
from quantir.runtime.primitives.fixed_point.softmax import SHORT_ROW, exponentials, sum_error

_LONGEST_CHAIN = 12


@rule(quantized(p.SOFTMAX(real("x"))))
def softmax(r: Rescaler, b: Rewriter, match: Match) -> Value:
    attributes, (x, y) = match.op("y").attributes, operands_of(b, match)
    axis, log = attributes["axis"], attributes["log"]
    x.require_one_scale()
    if not isinstance(length := x.value.dim(axis), int):
        length, short = SHORT_ROW, b.less(b.dim(x.value, axis), SHORT_ROW + 1)
        message = f"a softmax of over {SHORT_ROW} codes is lowered only at a fixed size"
        x = Codes(b.emit(p.CHECK, x.value, short, message=message), x.scale, x.zero_point)
    if not (log or x.is_wide or y.is_wide):
        with suppress(NoMatchError):
            return _as_in_tflite(r, b, x, y, axis, length)
    longest, scale = 1 << max(length - 1, 0).bit_length(), float(x.scale)
    if scale >= 2**13:
        raise NoMatchError("the input's scale is 2^13 or more, as if a mask were in its range")
    # Each power, and each one's part in the sum, is good to 2 in 2^30.
    unit = 0.5 ** (rows.log_bits(scale, x.value.dtype) if log else rows.SHARE_BITS)
    relative = 2 * (length + longest) / rows.ONE
    error = (
        2 * unit + 3e-6 + relative if log else 8 * unit + relative * np.minimum(y.span * y.scale, 1)
    )
    if longest > rows.LONGEST_AXIS:
        raise NoMatchError("its rows are too long for a sum in 32-bit fixed point")
    if np.any(error > (MOST_STEPS - 0.5) * y.scale):
        raise NoMatchError(f"{TOO_FINE}, or its rows are too long")
    shares = b.emit(
        p.WIDE_SOFTMAX, x.value, b.constant(rows.byte_exponentials(scale)),
        axis=axis, longest=longest, log=log, x_scale=scale,
    )  # fmt: skip
    return r.from_fixed_point(b, shares, np.asarray(unit), y)


def _as_in_tflite(r: Rescaler, b: Builder, x: Codes, y: Codes, axis: int, length: int) -> Value:
    scale = float(x.scale)
    if scale <= 2**-26 or 255 * (relative := sum_error(scale, length)) > MOST_STEPS - 0.5:
        raise NoMatchError("TFLite's sum is too coarse")
    dtype = INT8 if np.all(np.abs(y.scale * 256 - 1) < 0.005) else INT16
    shares = b.emit(
        p.INTEGER_SOFTMAX, x.value, b.constant(exponentials(scale)),
        axis=axis, dtype=dtype, x_scale=scale, x_zero_point=int(stored(x.zero_point)),
    )  # fmt: skip
    low, _ = integer_range(dtype)
    x = Codes(shares, np.asarray(-0.5 / low), b.like(low, shares))
    return r.rescale_rounded(b, x, y, 0.5 + 255 * relative * y.scale / x.scale)


def _mean(x: Pattern | str, axes: str) -> Pattern:
    return p.REDUCE(x, constant(axes), kind=p.Reduction.MEAN, keepdims=True)


def _over_deviation(x: Pattern) -> Pattern:
    variance = p.ADD(_mean(p.MUL(x, x) | p.POW(x, 2), "axes"), scalar("epsilon", rank=8))
    root = p.SQRT(variance)
    return p.DIV(x, root) | p.MUL(x, p.DIV(1, root) | p.POW(variance, -0.5))


def spelled_normalization(x: Pattern) -> Pattern:
    """As exporters write it."""
    centered = p.SUB(x, _mean(x, "centered axes"))
    return (_over_deviation(centered) | _over_deviation(x)).shared()


def finest_normalization(epsilon: float, count: int, gain: float) -> tuple[float, float]:
    """The least scales of the input, in whose squared steps epsilon is added, and of the result."""
    source = math.sqrt(max(epsilon, 0) / rows.LARGEST_EPSILON)
    result = gain * 2.0 ** (LEAST_BITS - rows.normalized_bits(count))
    return source * 1.001, result * 1.001  # float32 may round them down


@rule(spelled_normalization(real("x")))
def join_normalization(b: Builder, match: Match) -> Value | None:
    x, center = match["x"], "centered axes" in match.values
    axes = match["axes"].ints()
    if not axes or (center and axes != match["centered axes"].ints()):
        return None
    if match.root.output.shape != x.shape:
        return None
    epsilon = float(match["epsilon"].scalar() or 0)
    return b.emit(p.NORMALIZE, x, axes=axes, epsilon=epsilon, center=center)


@rule(p.QUANTIZE("x"))
def gain_and_bias(r: Rescaler, b: Rewriter, match: Match) -> Value | None:
    """Stored numbers that are multiplied and added, however many, are one product and one sum."""
    steps, source = _affine_steps(b, match["x"])
    if source is None or (source.primitive is p.DEQUANTIZE and not steps):
        return None
    b.origin = steps[-1][0].origin if source.primitive is p.DEQUANTIZE else source.origin
    y = Codes.of(b, match.root, "y")
    if source.primitive is p.DEQUANTIZE:
        x = Codes.of(b, source)
        bits, largest_bias = 14 if x.is_wide else 22, 2**20
        numbers, gain = b.mul(centered_codes(b, x), 2**bits), x.scale / 2**bits
    else:
        (numbers, gain), largest_bias = _lower_normalization(b, source), 2**16
    bias = np.zeros(())
    for op, other, place in steps:
        if other is not None:
            gain, bias = _after(op, other, place, gain, bias)
            continue
        moved_gain, moved_bias = moved(gain, op), moved(bias, op)
        if moved_gain is None or moved_bias is None:
            raise NoMatchError("its gain or bias is spread over several axes")
        numbers, gain, bias = on_codes(b, op, numbers), moved_gain, moved_bias
    if np.any(np.abs(bias) > largest_bias * y.scale):  # which the rest would have to cancel
        raise NoMatchError(TOO_FINE)
    return r.from_fixed_point(b, numbers, gain, y, bias)


_Step = tuple[Op, Array | None, int]
"""An operation, the stored numbers that it takes unless it only moves, and the other's place."""


def _affine_steps(b: Rewriter, value: Value) -> tuple[list[_Step], Op | None]:
    """Those that lead to `value`, and the `dequantize` or `normalize` that they start from."""
    steps: list[_Step] = []
    while (op := b.uses.producers.get(value)) and len(steps) < _LONGEST_CHAIN:
        if op.output.dtype != FLOAT32:
            break
        if op.primitive in (p.DEQUANTIZE, p.NORMALIZE):
            return steps, op
        if (step := _step(b, op)) is None:
            break
        steps, value = [step, *steps], op.inputs[step[2]]
    return [], None


def _step(b: Rewriter, op: Op) -> _Step | None:
    if Trait.REARRANGES in op.primitive.traits:
        return op, None, 0
    for place in {p.ADD: (0, 1), p.SUB: (0, 1), p.MUL: (0, 1), p.DIV: (0,)}.get(op.primitive, ()):
        numbers = real_numbers(op.inputs[1 - place], b.uses)
        if numbers is not None and numbers.size and op.inputs[place].shape == op.output.shape:
            return op, collapsed(numbers), place
    return None


def _after(op: Op, other: Array, place: int, gain: Array, bias: Array) -> tuple[Array, Array]:
    def apply(x: Array, other: Array) -> Array:
        return np.asarray(op.primitive.compute(*((other, x) if place else (x, other))))

    scales = op.primitive in (p.MUL, p.DIV)
    return apply(gain, other if scales else np.zeros(())), apply(bias, other)


def centered_codes(b: Builder, x: Codes) -> Value:
    whole = b.cast(x.value, INT32)
    return b.sub(whole, b.cast(x.zero_point, INT32)) if stored(x.zero_point).any() else whole


def _lower_normalization(b: Rewriter, op: Op) -> tuple[Value, Array]:
    """In fixed point, and its unit."""
    if (source := b.uses.made_by(op["x"], p.DEQUANTIZE)) is None:
        raise NoMatchError("the input is not quantized")
    (x := Codes.of(b, source)).require_one_scale()
    axes, center, codes = op.attributes["axes"], op.attributes["center"], x.value
    if not (lengths := static_shape(codes.shape and tuple(map(codes.dim, axes)))) or 0 in lengths:
        raise NoMatchError(NEEDS_SIZES)
    if len(axes) == 1 and lengths[0] > rows.LONGEST_AXIS:  # as a group normalization is exported
        axis = axes[0] % codes.rank
        inner = next(n for n in range(rows.LONGEST_AXIS, 0, -1) if lengths[0] % n == 0)
        axes, lengths = (axis, axis + 1), (lengths[0] // inner, inner)
        codes = b.reshape(codes, [b.shape(codes, 0, axis), *lengths, b.shape(codes, axis + 1)])
    if max(lengths) > rows.LONGEST_AXIS or math.prod(lengths) > rows.MOST_ELEMENTS:
        raise NoMatchError("its rows are too long for sums in 32-bit fixed point")
    if not 0 <= (epsilon := op.attributes["epsilon"] / float(x.scale) ** 2) <= rows.LARGEST_EPSILON:
        raise NoMatchError(
            "its epsilon is negative, or above every variance that the codes can have"
        )
    if not center and stored(x.zero_point).any():
        if x.is_wide:
            raise NoMatchError("the squares of 16-bit codes with a zero point overflow int32")
        codes = b.cast(centered_codes(b, replace(x, value=codes)), INT16)
    numbers = b.emit(p.INTEGER_NORMALIZE, codes, axes=axes, epsilon=epsilon, center=center)
    if numbers.rank != x.value.rank:
        numbers = b.reshape(numbers, b.shape(x.value))
    return numbers, np.asarray(0.5 ** rows.normalized_bits(math.prod(lengths)))
