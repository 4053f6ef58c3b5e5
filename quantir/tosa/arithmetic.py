"""The operators on floats, and on integers that are not codes."""

import math

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import require, sizes, stored, widened
from quantir.tosa.operators import BOOL, FLOAT16, FLOAT32, INT32, each, emit, typed

_ELEMENTWISE = {
    **{f: f.name for f in (p.ADD, p.SUB, p.MUL, p.ABS, p.CEIL, p.FLOOR, p.EXP, p.LOG)},
    **{f: f.name for f in (p.TANH, p.SIGMOID, p.ERF)},
    **{f: f"bitwise_{f.name}" for f in (p.AND, p.OR, p.XOR)},
    p.DIV: "intdiv",
    p.MAX: "maximum",
    p.MIN: "minimum",
}
_COMPARISONS = {p.EQUAL: "equal", p.LESS: "greater", p.LESS_EQUAL: "greater_equal"}
_REDUCTIONS = {
    p.Reduction.SUM: "reduce_sum",
    p.Reduction.PROD: "reduce_product",
    p.Reduction.MAX: "reduce_max",
    p.Reduction.MIN: "reduce_min",
}
_TURN = 3217 / 2**9, -2391 / 2**27, math.tau - 3217 / 2**9 + 2391 / 2**27
"""2 pi, as a sum whose first two terms have at most 12 bits."""


@ir.rule(ir.operation([p.MIN, p.MAX], "x", ir.scalar("bound", rank=8)))
def _clamp(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, bound = match["x"], stored(match["bound"]).flat[0]
    if x.dtype.kind != "i":
        return None
    low, high = np.array([np.iinfo(x.dtype).min, np.iinfo(x.dtype).max], x.dtype)
    low, high = (bound, high) if match.root.primitive is p.MAX else (low, bound)
    return each(b, "clamp", x, min_val=low, max_val=high)


@ir.rule(ir.operation([p.AND, p.OR, p.XOR, p.NOT], "x"))
def _logical(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op = match.root
    return each(b, f"logical_{op.primitive}", *op.inputs) if op.output.dtype == BOOL else None


@ir.rule(ir.operation(_ELEMENTWISE))
def _elementwise(b: ir.Builder, match: ir.Match) -> ir.Value:
    op = match.root
    if op.primitive is p.MUL and op.output.dtype.kind == "f":
        for x, factor in (op.inputs, op.inputs[::-1]):
            if factor.constant is not None and not factor.constant.any():
                return b.broadcast(b.sub(x, x), sizes(op.output))  # MLIR takes 0 * NaN for 0
    return each(b, _ELEMENTWISE[op.primitive], *op.inputs)


@ir.rule(ir.operation(_COMPARISONS))
def _compare(b: ir.Builder, match: ir.Match) -> ir.Value:
    op = match.root
    return emit(b, _COMPARISONS[op.primitive], op.inputs[::-1], op.output.type)


@ir.rule(p.WHERE())
def _where(b: ir.Builder, match: ir.Match) -> ir.Value:
    return emit(b, "select", match.root.inputs, match.root.output.type)


@ir.rule(ir.operation([p.SIN, p.COS], "x"))
def _periodic(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """TOSA's are accurate only near 0. Whole turns go first, in products that are exact."""
    if (x := match["x"]).dtype != FLOAT32:
        return None
    x = b.where(b.less(b.emit(p.ABS, x), 10**8), x, np.nan)  # rather than a wrong angle
    turns = b.emit(p.FLOOR, b.add(b.mul(x, 1 / math.tau), 0.5))
    many = b.mul(b.emit(p.FLOOR, b.add(b.mul(turns, 2**-12), 0.5)), 2**12)
    few = b.sub(turns, many)
    for piece in _TURN:
        x = b.sub(b.sub(x, b.mul(many, piece)), b.mul(few, piece))
    return each(b, match.root.primitive.name, x)


def _converted(b: ir.Builder, x: ir.Value, dtype: np.dtype[np.generic]) -> ir.Value:
    """TOSA's own cast, which rounds floats to the nearest even integer."""
    return emit(b, "cast", [x], typed(dtype, sizes(x)))


@ir.rule(p.ROUND("x"))
def _round(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    if (x := match["x"]).dtype != FLOAT32:
        return None
    has_fraction = b.less(b.emit(p.ABS, x), 2**23)
    whole = _converted(b, b.where(has_fraction, x, 0), INT32)
    return b.where(has_fraction, b.cast(whole, FLOAT32), x)


@ir.rule(p.CAST("x"))
def _cast(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, dtype = match["x"], match.root.output.dtype
    pair = {x.dtype, dtype}
    require(all(t.kind in "biuf" and t.itemsize <= 4 for t in pair), "TOSA lacks one of its types")
    if len(pair) == 1:
        return x
    if FLOAT16 in pair:
        return _converted(b, x, dtype) if FLOAT32 in pair else b.cast(b.cast(x, FLOAT32), dtype)
    if x.dtype == FLOAT32 and dtype == BOOL:
        return b.emit(p.NOT, b.equal(x, 0))
    if INT32 not in pair:
        return b.cast(b.cast(x, INT32), dtype)
    if x.dtype == FLOAT32:
        x = b.where(b.less(x, 0), b.emit(p.CEIL, x), b.emit(p.FLOOR, x))
    y = _converted(b, x, dtype)
    return b.binary(p.AND, y, np.iinfo(x.dtype).max) if x.dtype.kind == "u" else y


@ir.rule(p.REDUCE("x"))
def _reduce(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, x, kind = match.root, match["x"], match.root.attributes["kind"]
    axes = stored(op["axes"], "an axis").tolist() if "axes" in op.operands else range(x.rank)
    if kind is p.Reduction.MEAN:
        require(x.dtype == FLOAT32, f"TOSA has no mean of {x.dtype}")
        total = b.reduce(x, p.Reduction.SUM, axes, keepdims=op.attributes["keepdims"])
        return b.div(total, math.prod(sizes(x)[axis] for axis in axes))
    y, shape = x, list(sizes(x))
    for axis in axes:
        shape[axis] = 1
        y = emit(b, _REDUCTIONS[kind], [y], typed(x.dtype, shape), axis=np.int32(axis % x.rank))
    if x.dtype == FLOAT32 and kind in (p.Reduction.MAX, p.Reduction.MIN):
        # IREE starts from the largest float, which would hide a row that is all masked.
        infinity = -np.inf if kind is p.Reduction.MAX else np.inf
        others = b.cast(b.emit(p.NOT, b.equal(x, infinity)), INT32)
        y = b.where(b.less(0, b.reduce(others, p.Reduction.MAX, axes, keepdims=True)), y, infinity)
    return b.reshape(y, sizes(op.output))


@ir.rule(p.ARG_EXTREME("x", largest=True, last=False))
def _argmax(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, axis = match["x"], match.root.attributes["axis"] % match["x"].rank
    result = typed(INT32, sizes(x)[:axis] + sizes(x)[axis + 1 :])
    y = emit(b, "argmax", [x], result, axis=np.int32(axis))
    return widened(b, b.reshape(y, sizes(match.root.output)), (0, x.size(axis)))


RULES = (
    *(_clamp, _logical, _elementwise, _compare, _where, _periodic, _round, _cast),
    *(_reduce, _argmax),
)
