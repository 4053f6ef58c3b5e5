"""Makes a table of each chain of functions of one code."""

import numpy as np

from quantir.lowering.builtin_functions import as_builtin
from quantir.lowering.codes import MOST_STEPS
from quantir.lowering.moves import LONGEST_FUNCTION
from quantir.lowering.rescaler import Codes, Rescaler
from quantir.lowering.signs import converted
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    integer_range,
)
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, NoMatchError, constant, operation, rule, scalar
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH
from quantir.runtime.passes.qdq.requantizing import stored
from quantir.runtime.passes.tables import QUANTIZED_FUNCTION, function_of_codes, may_divide_by_zero
from quantir.runtime.primitives.fixed_point.rescaling import TABLE_SIZES

_FINER = 128  # than 8-bit codes are the int16 entries that they are interpolated from


def every_code(dtype: DType) -> Array:
    low, high = integer_range(dtype)
    return np.arange(low, high + 1, dtype=dtype)


def _table(r: Rescaler, b: Rewriter, match: Match, dtype: DType) -> Value | None:
    found = function_of_codes(match.root, match.uses, LONGEST_FUNCTION)
    if found is None or match.root.output.dtype not in (INT8, INT16):
        return None
    (*ops, last), codes = found
    if codes.dtype != dtype or may_divide_by_zero(ops):
        return None
    b.origin, reals = ops[-1].origin, run_ops(ops, {codes: every_code(dtype)})

    def quantize(scale: Array, zero_point: Array) -> Array:
        return np.asarray(p.QUANTIZE.compute(reals, scale, zero_point, **last.attributes))

    results = quantize(*map(stored, last.inputs[1:]))
    if r.functions == "builtin" and dtype == results.dtype == INT8:
        sides = Codes.of(b, next(op for op in ops if codes in op.inputs)), Codes.of(b, last, "y")
        x_side, y_side = ((float(each.scale), int(stored(each.zero_point))) for each in sides)
        if own := as_builtin(p.Builtin("", *x_side, *y_side), reals.astype(FLOAT64), results):
            return b.emit(p.TABLE, codes, b.constant(own[1]), builtin=own[0])
    if dtype == INT8:
        return b.emit(p.TABLE, codes, b.constant(results))
    if results.dtype == INT16:
        return b.emit(p.TABLE, codes, b.constant(_knots(results, MOST_STEPS)))
    y = Codes.of(b, last, "y")
    fine = quantize(stored(last["y_scale"]) / _FINER, np.zeros((), INT16))
    entries = b.constant(_knots(fine, _FINER // 2))
    return r.to_scale(
        b, Codes(b.emit(p.TABLE, codes, entries), y.scale / _FINER, b.constant(0, INT16)), y
    )


@rule(QUANTIZED_FUNCTION)
def table(r: Rescaler, b: Rewriter, match: Match) -> Value | None:
    return _table(r, b, match, INT8)


@rule(QUANTIZED_FUNCTION)
def interpolated_table(r: Rescaler, b: Rewriter, match: Match) -> Value | None:
    return _table(r, b, match, INT16)


def _for_every_code(match: Match) -> tuple[Value, Array] | None:
    """The codes that the match is a function of, and its result for each."""
    found = function_of_codes(match.root, match.uses, LONGEST_FUNCTION)
    if found is None or found[1].dtype not in (INT8, INT16) or may_divide_by_zero(found[0]):
        return None
    ops, codes = found
    return codes, run_ops(ops, {codes: every_code(codes.dtype)})


@rule(operation([p.EQUAL, p.LESS, p.LESS_EQUAL, p.CAST]))
def compare_codes(b: Rewriter, match: Match) -> Value | None:
    """A test of one code, which a single run of codes passes, or a single run fails."""
    op = match.root
    if op.output.dtype != BOOL or op.inputs[0].dtype != FLOAT32:
        return None
    if (found := _for_every_code(match)) is None:
        return None
    codes, passes = found
    every = every_code(codes.dtype)
    if len(changes := every[1:][np.diff(passes)]) > 2:
        raise NoMatchError("the codes that pass its test are not one range")
    low, high = (*changes.tolist(), 2**15, 2**15)[:2]
    between = _between(b, codes, np.asarray(low), np.asarray(high))
    return b.emit(p.NOT, between) if passes[0] else between


_ONE_SCALE = p.DEQUANTIZE("codes", scalar(), scalar()).named("real").shared()
_TESTS = [p.EQUAL, p.LESS, p.LESS_EQUAL]


@rule(
    operation(_TESTS, _ONE_SCALE, constant("bounds"))
    | operation(_TESTS, constant("bounds"), _ONE_SCALE)
)
def compare_with_array(b: Rewriter, match: Match) -> Value | None:
    """Each element has its own run of codes."""
    op, codes, bounds = match.root, match["codes"], stored(match["bounds"])
    if codes.dtype not in (INT8, INT16) or bounds.dtype != FLOAT32 or np.isnan(bounds).any():
        return None
    every = every_code(codes.dtype)
    reals = run_ops([match.op("real")], {codes: every})
    if not np.all(reals[:-1] <= reals[1:]):
        return None
    equal, above = (reals.searchsorted(bounds, side) + int(every[0]) for side in ("left", "right"))
    if op.primitive is p.EQUAL:
        return _between(b, codes, equal, above)
    is_first = op.inputs[0] is match["real"]
    limit = b.constant(equal if is_first == (op.primitive is p.LESS) else above, INT32)
    x = b.cast(codes, INT32)
    return b.less(x, limit) if is_first else b.emit(p.LESS_EQUAL, limit, x)


def _between(b: Rewriter, codes: Value, low: Array, end: Array) -> Value:
    x = b.cast(codes, INT32)
    return b.emit(p.AND, b.less(b.constant(low - 1, INT32), x), b.less(x, b.constant(end, INT32)))


@rule(p.CAST("x"))
def cast_codes(b: Rewriter, match: Match) -> Value | None:
    """A function of one code that ends in integers, as an image's pixels do, is an exact table."""
    dtype = match.root.output.dtype
    if match["x"].dtype != FLOAT32 or dtype.kind not in "iu":
        return None
    if (found := _for_every_code(match)) is None:
        return None
    codes, results = found
    if not -(2**15) <= results.min() <= results.max() < 2**15:
        raise NoMatchError("its integers may have over 16 bits")
    if codes.dtype == INT8 and dtype == UINT8:
        return converted(b, b.emit(p.TABLE, codes, b.constant((results ^ 128).view(INT8))), dtype)
    entries = results.astype(INT16) if codes.dtype == INT8 else _knots(results.astype(INT16), 0)
    return b.cast(b.emit(p.TABLE, codes, b.constant(entries)), dtype)


def _knots(results: Array, tolerance: int) -> Array:
    """The fewest entries that give every code's result to within the tolerance."""
    beyond = np.clip(2 * int(results[-1]) - int(results[-2]), *integer_range(INT16))
    every = np.append(results, INT16.type(beyond))
    for size in TABLE_SIZES[:-1]:
        entries = every[:: len(results) // (size - 1)].copy()
        found = p.TABLE.compute(every_code(INT16), entries)
        if np.abs(found.astype(int) - results).max() <= tolerance:
            return entries
    return every


_MONOTONIC = (
    operation([p.ADD, p.SUB, p.MUL, p.DIV, p.MIN, p.MAX], "x", scalar())
    | p.SUB(scalar(), "x")
    | p.NEG("x")
).where(lambda match: match["x"].dtype == FLOAT32, "integers would wrap")


@rule(p.CAST("x", dtype=FLOAT32))
def cast_as_dequantize(b: Rewriter, match: Match) -> Value | None:
    """Narrow integers and booleans are codes with a scale of 1."""
    x = b.cast(match["x"], INT8) if match["x"].dtype == BOOL else match["x"]
    if x.dtype not in EITHER_WIDTH:
        return None
    return b.dequantize(x, b.constant(1, FLOAT32), b.like(0, x))


@rule(QUANTIZED_FUNCTION)
def clamp_wide_integers(b: Rewriter, match: Match) -> Value | None:
    """A mask or a count in int64 is a code too, if all that lies beyond the codes saturates."""
    source, steps = _MONOTONIC.shared().trace(match["x"], b.uses, LONGEST_FUNCTION)
    cast = b.uses.made_by(source, p.CAST)
    if cast is None or cast["x"].dtype not in (INT32, INT64) or source.dtype != FLOAT32:
        return None
    if b.uses.made_by(cast["x"], p.CONV_INTEGER, p.MATMUL_INTEGER):
        return None
    ops, x = [*(step.root for step in steps), match.root], cast["x"]
    for dtype in (INT8, INT16):
        ends = [
            run_ops(ops, {source: np.array(integer_range(t), FLOAT32)}) for t in (dtype, x.dtype)
        ]
        if np.array_equal(*ends):
            b.origin = cast.origin
            codes = b.cast(b.clamp(x, *integer_range(dtype)), dtype)
            y = b.dequantize(codes, b.constant(1, FLOAT32), b.like(0, codes))
            for op in ops:
                b.origin, operands = op.origin, [y if v is source else v for v in op.inputs]
                y, source = b.emit(op.primitive, *operands, **op.attributes), op.output
            return y
    b.origin = cast.origin
    raise NoMatchError("its integers may have over 16 bits, and their codes do not saturate")
