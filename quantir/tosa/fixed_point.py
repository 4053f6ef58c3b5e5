"""Rescales, tables and the softmax of codes, with the bits of their definitions."""

import math

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import require, sizes, stored
from quantir.tosa.operators import INT8, INT16, INT32, INT48, each, emit


def _is_plain(zero_point: ir.Value) -> bool:
    """TOSA has one for a whole tensor, and only int8 may have another than 0."""
    number = zero_point.scalar()
    return number is not None and (zero_point.dtype == INT8 or not number)


@ir.rule(p.RESCALE("x", *[ir.constant()] * 4))
def _rescale(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, x, y = match.root, match["x"], match.root.output
    x_zero_point, y_zero_point, zero = op["x_zero_point"], op["y_zero_point"], b.constant(0, INT32)
    multiplier, shift = np.broadcast_arrays(stored(op["multiplier"]), stored(op["shift"]))
    rounding, left = op.attributes["rounding"], op.attributes["left_shift"]

    # TOSA takes only what has fewer bits than the shift. What has more saturates the codes.
    bits = min(8 * x.dtype.itemsize + left, 31)
    is_short = multiplier.dtype == INT16
    clamps = not is_short and y.dtype != INT32 and shift.min() <= bits
    # The second of two roundings goes by the size of the shift, which must then stay as it is.
    lifts = left and (shift.min() - left < 2 or (rounding == "double" and shift.max() > 31))
    if clamps or lifts or x.dtype not in (INT8, INT32, INT48) or not _is_plain(x_zero_point):
        x = b.cast(x, INT32)
        x = x if x_zero_point.scalar() == 0 else b.sub(x, b.cast(x_zero_point, INT32))
        x, x_zero_point, left = b.mul(x, 1 << left) if left else x, zero, 0
    if clamps:
        end = 1 << np.minimum(shift, 32).astype(np.int64) - 1
        x = b.clamp(x, b.constant(-end, INT32), b.constant(end - 1, INT32))
    finishes = y.dtype in (INT8, INT16, INT32) and _is_plain(y_zero_point)

    if multiplier.size not in (1, *multiplier.shape[-1:]):
        inner = sizes(x)[-multiplier.ndim :]  # only the last axis may have several
        multiplier, shift = (np.broadcast_to(each, inner) for each in (multiplier, shift))
        x = b.reshape(x, [-1, math.prod(inner)])
    zeros = [stored(z).ravel() for z in (x_zero_point, y_zero_point if finishes else zero)]
    parameters = multiplier.ravel(), (shift - left).astype(INT8).ravel(), *zeros
    mode = "SINGLE" if is_short else rounding.upper()
    result = emit(
        b, "rescale", [x, *map(b.constant, parameters)], ir.TensorType(zeros[1].dtype, x.shape),
        scale32=not is_short, rounding_mode=f"#tosa.rounding_mode<{mode}_ROUND>",
        per_channel=multiplier.size > 1, input_unsigned=False, output_unsigned=False,
    )  # fmt: skip
    result = b.reshape(result, sizes(y))
    if finishes:
        return result
    ends = np.iinfo(y.dtype)
    return b.cast(b.clamp(b.add(result, b.cast(y_zero_point, INT32)), ends.min, ends.max), y.dtype)


@ir.rule(p.TABLE("x", "entries"))
def _table(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, y, entries = match["x"], match.root.output, stored(match["entries"]).astype(int)
    if x.dtype == INT8:
        return emit(b, "table", match.root.inputs, y.type) if y.dtype == INT8 else None
    if len(entries) != 513 or np.abs(np.diff(entries)).max() >= 2**15:
        return None
    fine = emit(b, "table", match.root.inputs, ir.TensorType(INT32, y.shape))
    return b.cast(each(b, "arithmetic_right_shift", fine, 7, round=True), INT16)


@ir.rule(p.INTEGER_SOFTMAX("x", "exponentials"))
def _softmax(b: ir.Builder, match: ir.Match) -> ir.Value:
    """The formulas of docs/lowering.md in 32 bits. The primitive's decomposition needs 64."""
    x, axis, y = match["x"], match.root.attributes["axis"], match.root.output
    require(sizes(x)[axis] < 2**21, "its rows are too long for TOSA's sums")

    def times(first: ir.Value, second: ir.Value | int) -> ir.Value:
        return each(b, "mul", first, second, shift=31)

    def right(value: ir.Value, bits: ir.Value | int, round: bool = False) -> ir.Value:
        return each(b, "arithmetic_right_shift", value, bits, round=round)

    def along_rows(value: ir.Value, kind: p.Reduction = p.Reduction.SUM) -> ir.Value:
        return b.reduce(value, kind, [axis], keepdims=True)

    below = b.sub(b.cast(along_rows(x, p.Reduction.MAX), INT32), b.cast(x, INT32))
    powers = b.gather(match["exponentials"], below, 0)
    terms = right(powers, 12, round=True)

    # A long row's total has over 31 bits, so its last 10 are summed apart.
    low = along_rows(b.binary(p.AND, terms, 1023))
    high = b.add(along_rows(right(terms, 10)), right(low, 10))
    room = each(b, "clz", high)
    last_bits = right(b.mul(b.binary(p.AND, low, 1023), 2**21), b.sub(32, room))
    half = b.add(each(b, "logical_left_shift", high, b.sub(room, 1)), last_bits)

    inverse = b.add(times(half, round(-(2**29) * 32 / 17)), round(2**29 * 48 / 17))
    for _ in range(3):
        inverse = b.add(inverse, b.mul(times(inverse, b.sub(2**29, times(half, inverse))), 4))
    doubled = b.add(inverse, b.binary(p.MIN, inverse, b.sub(2**31 - 1, inverse)))
    ends = np.iinfo(y.dtype)
    all_but_one = b.clamp(b.sub(52 - ends.bits, room), None, 31)
    levels = right(right(times(powers, doubled), all_but_one), 1, round=True)
    return b.cast(b.clamp(b.add(levels, ends.min), None, ends.max), y.dtype)


RULES = _rescale, _table, _softmax
