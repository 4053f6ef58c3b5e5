"""Other ways to say an operation, for the types in which a back end lacks it.

Those on integers are exact. On floats the order of a sum may change, and a power's last bits.
"""

from functools import reduce

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import sizes, stored
from quantir.runtime.ir.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32

_DIGITS = {"bool": 1, "uint8": 2, "int16": 3, "int32": 5}  # in base 128, with the number's sign
_EXPONENT_BITS = 7  # which reach every power of 2 in float32
_COMBINE = {
    p.Reduction.SUM: p.ADD,
    p.Reduction.PROD: p.MUL,
    p.Reduction.MAX: p.MAX,
    p.Reduction.MIN: p.MIN,
}


@ir.rule(ir.operation([p.TRANSPOSE, p.GATHER, p.GATHER_ND, p.PAD, p.SLICE, p.CONCAT, p.WHERE]))
def _move_digits(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Everything moves int8."""
    op = match.root
    if (count := _DIGITS.get(op.output.dtype.name)) is None:
        return None
    rests = {n: b.cast(op.inputs[n], INT32) for n in op.carried}
    moved = []
    for place in range(count):
        operands = list(op.inputs)
        for n, rest in rests.items():
            rests[n] = b.div(rest, 128)
            last = place == count - 1
            operands[n] = b.cast(rest if last else b.sub(rest, b.mul(rests[n], 128)), INT8)
        moved.append(b.cast(b.emit(op.primitive, *operands, **op.attributes), INT32))
    return b.cast(reduce(lambda y, low: b.add(b.mul(y, 128), low), moved[::-1]), op.output.dtype)


@ir.rule(p.CAST("x"))
def _cast_unsigned(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    def change_sign(x: ir.Value, source: np.integer, target: np.integer) -> ir.Value:
        operands = map(b.constant, (source, np.int32(2**30), np.int32(30), target))
        return b.emit(p.RESCALE, x, *operands, rounding="single", left_shift=0, scales=None)

    x, dtype = match["x"], match.root.output.dtype
    if x.dtype == np.uint8:
        return b.cast(b.add(b.cast(change_sign(x, np.uint8(128), np.int8(0)), INT32), 128), dtype)
    if dtype == np.uint8 and x.dtype != np.int64:
        return change_sign(b.cast(b.sub(b.cast(x, INT32), 128), INT8), np.int8(0), np.uint8(128))
    return None


@ir.rule(p.REDUCE("x"))
def reduce_by_halves(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, x, combine = match.root, match["x"], _COMBINE.get(match.root.attributes["kind"])
    axes = op["axes"].ints() if "axes" in op.operands else range(x.rank)
    if combine is None or axes is None or x.dtype not in (INT16, INT32, FLOAT32):
        return None
    for axis in axes:
        while half := (size := x.size(axis)) // 2:
            pairs = b.emit(combine, b.slice(x, axis, 0, half), b.slice(x, axis, size - half))
            x = b.concat([pairs, b.slice(x, axis, half, half + 1)][: 1 + size % 2], axis)
    return b.reshape(x, sizes(op.output))


@ir.rule(p.CUMULATE("x", "axis"))
def _cumulate_by_doubling(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    y, axis, attributes = match["x"], int(stored(match["axis"], "its axis")), match.root.attributes
    if y.dtype not in (INT32, FLOAT32):
        return None
    combine, neutral = (p.MUL, b.like(1, y)) if attributes["product"] else (p.ADD, b.like(0, y))

    def shifted(x: ir.Value, step: int) -> ir.Value:
        pads = np.zeros((2, x.rank), np.int64)
        pads[:, axis] = (-step, step) if attributes["reverse"] else (step, -step)
        return b.emit(p.PAD, x, b.constant(pads.ravel()), neutral, mode=p.PadMode.CONSTANT)

    y = shifted(y, 1) if attributes["exclusive"] else y
    for level in range((y.size(axis) - 1).bit_length()):
        y = b.emit(combine, y, shifted(y, 2**level))
    return y


@ir.rule(p.ARG_EXTREME("x"))
def _find_extreme(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, attributes = match["x"], match.root.attributes
    if x.dtype not in (INT16, INT32):
        return None
    x = b.cast(x, INT32)
    kind = p.Reduction.MAX if attributes["largest"] else p.Reduction.MIN
    is_it = b.equal(x, b.reduce(x, kind, [attributes["axis"]], keepdims=True))
    return b.emit(p.ARG_EXTREME, b.cast(is_it, INT8), **{**attributes, "largest": True})


@ir.rule(p.MOD("x", "divisor"))
def _modulo(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, divisor = match["x"], match["divisor"]
    if x.dtype != INT32:
        return None
    rest = b.sub(x, b.mul(b.div(x, divisor), divisor))
    opposed = b.less(b.mul(b.clamp(rest, -1, 1), b.clamp(divisor, -1, 1)), 0)
    return b.add(rest, b.mul(b.cast(opposed, INT32), divisor))


@ir.rule(p.POW("x", "y"))
def _power(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, y = match["x"], match["y"]
    if not y.shape and (n := y.scalar()) in range(1, 9):
        return reduce(b.mul, [x] * int(n or 0))
    if not x.dtype == y.dtype == FLOAT32:
        return None
    is_whole, is_lowest = b.equal(b.emit(p.FLOOR, y), y), b.less(x, float(np.finfo(FLOAT32).min))
    base = b.where(b.emit(p.OR, is_whole, is_lowest), b.emit(p.ABS, x), x)
    size = b.emit(p.EXP, b.mul(b.emit(p.LOG, base), y))
    size = b.where(b.less(base, 0), b.like(np.nan, x), size)  # which a fast `exp` may lose
    if is_whole.constant is None or is_whole.constant.any():
        is_small = b.emit(p.AND, is_whole, b.less(b.emit(p.ABS, y), 2**_EXPONENT_BITS))
        size = b.where(is_small, _by_squaring(b, base, y), size)
    size = b.where(b.equal(base, 1), b.like(1, x), size)
    negative = b.emit(p.AND, b.less(x, 0), _is_odd(b, y))
    return b.where(negative, b.emit(p.NEG, size), size)


def _is_odd(b: ir.Builder, y: ir.Value) -> ir.Value:
    return b.equal(b.sub(y, b.mul(b.emit(p.FLOOR, b.mul(y, 0.5)), 2)), 1)


def _by_squaring(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """For whole exponents. A logarithm would leave 2^15 just short of 32,768."""
    power, rest = b.like(1, x), b.emit(p.ABS, y)
    for _ in range(_EXPONENT_BITS):
        power = b.where(_is_odd(b, rest), b.mul(power, x), power)
        x, rest = b.mul(x, x), b.emit(p.FLOOR, b.mul(rest, 0.5))
    return b.where(b.less(y, 0), b.div(1, power), power)


@ir.rule(ir.operation())
def in_32_bits(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """For arithmetic that has no narrower types. The result wraps or rounds as it would."""
    op, traits = match.root, match.root.primitive.traits
    narrow = op.inputs[0].dtype
    moves = op.primitive in (p.GATHER, p.CONCAT) and narrow != np.int8  # or digits would come back
    widens = ir.Trait.WIDENS in traits or op.primitive is p.CUMULATE or moves
    if not widens or narrow.kind not in "biuf" or narrow.itemsize > 2 or op.primitive is p.WHERE:
        return None
    wide = FLOAT32 if narrow == FLOAT16 else INT32
    operands = (b.cast(x, wide) if x.dtype == narrow else x for x in op.inputs)
    return b.cast(b.emit(op.primitive, *operands, **op.attributes), op.output.dtype)


substitutes = (
    *(_move_digits, _cast_unsigned, reduce_by_halves, _cumulate_by_doubling, _find_extreme),
    *(_modulo, _power),
)
