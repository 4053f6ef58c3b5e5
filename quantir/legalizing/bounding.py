"""Reorders int64 arithmetic so that a clamp or a remainder comes before what could pass 32 bits.

An index such as `clip(position + 1, 0, 8)` can then be narrowed for every int32 position.
"""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.spans import integer_spans
from quantir.runtime.ir.dtypes import INT32, INT64
from quantir.runtime.ir.types import element_count
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes, until_stable

_SUMS = p.ADD, p.SUB
_LARGEST = 2**31
_IS_WIDE = ir.Pattern(test=lambda value: value.dtype == np.int64 and value.constant is None)
_SHIFTED = ir.operation(_SUMS, _IS_WIDE.named("x"), ir.constant("shift")).named("sum").shared()


def _reach(x: ir.Value, uses: ir.Uses, room: int = 8) -> float:
    """How large it can be. What is neither stored nor arithmetic must later be proved to fit."""
    if x.constant is not None:
        return float(np.abs(x.constant.astype(float)).max(initial=0))
    if not (op := uses.made_by(x, *_SUMS, p.MUL)):
        return _LARGEST
    first, second = (_reach(each, uses, room - 1) if room else np.inf for each in op.inputs)
    return first * second if op.primitive is p.MUL else first + second


@ir.rule(
    ir.operation([p.MIN, p.MAX, p.LESS, p.LESS_EQUAL], _SHIFTED, ir.constant("bound"))
    | ir.operation([p.LESS, p.LESS_EQUAL], ir.constant("bound"), _SHIFTED)
)
def _compare_first(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, shifting, shift = match.root, match.op("sum").primitive, match["shift"]
    if max(_reach(x, match.uses) for x in (shift, match["bound"])) >= _LARGEST / 2:
        return None
    bound = b.emit(p.SUB if shifting is p.ADD else p.ADD, match["bound"], shift)
    y = b.emit(op.primitive, *(match["x"] if x is match["sum"] else bound for x in op.inputs))
    return y if y.dtype == bool else b.emit(shifting, y, shift)


@ir.rule(p.MOD(ir.operation([*_SUMS, p.MUL]).named("total").shared(), ir.scalar("n")))
def _remainders_first(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    total, n = match.op("total"), match["n"]
    large = [x for x in total.inputs if x.constant is None and not match.uses.made_by(x, p.MOD)]
    if n.dtype != np.int64 or not large or _reach(total.output, match.uses) >= 2**62:
        return None
    terms = (b.emit(p.MOD, x, n) if x in large else x for x in total.inputs)
    return b.emit(p.MOD, b.emit(total.primitive, *terms), n) if (n.scalar() or 0) > 0 else None


@ir.rule(p.ABS(p.SUB("a", "b").shared()))
def _distance(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    pair = match["a"], match["b"]
    if match.root.output.dtype != np.int64 or max(_reach(x, match.uses) for x in pair) > _LARGEST:
        return None
    return b.sub(b.emit(p.MAX, *pair), b.emit(p.MIN, *pair))


@ir.rule(p.CAST(p.CAST("x", dtype=INT32).shared(), dtype=INT64))
def _cast_once(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """So that the narrow type still bounds the numbers."""
    x = match["x"]
    return b.cast(x, INT64) if x.dtype.kind in "biu" and x.dtype.itemsize < INT32.itemsize else None


def _saturated(b: ir.Builder, total: ir.Op) -> ir.Value:
    """The sum where it is within 2^29, and else a number of its sign from there to int32's end.

    A sum of the terms' high halves says which. It is off by less than 2^16 for each term.
    """
    halves = b.cast(b.div(total["x"], 2**16), INT32)
    rough = b.emit(total.primitive, halves, *total.inputs[1:], **total.attributes)
    held = b.clamp(rough, -(2**14), 2**14)
    near = b.where(b.equal(rough, held), b.cast(total.output, held.dtype), b.mul(held, 2**16))
    return b.cast(near, total.output.dtype)


def _may_overflow(match: ir.Match) -> bool:
    """And has few enough terms for `_saturated`. A count of truth values fits as it is."""
    total = match.op("total")
    x, axes = total["x"], total.operands.get("axis") or total.operands.get("axes")
    listed = range(x.rank) if axes is None else axes.ints()
    terms = listed and element_count([x.dim(axis) for axis in listed])
    cast = match.uses.made_by(x, p.CAST)
    return bool(terms and terms <= 2**13) and not (cast and cast["x"].dtype.itemsize < 4)


_TOTAL = p.CUMULATE(_IS_WIDE, product=False) | p.REDUCE(_IS_WIDE, kind=p.Reduction.SUM)
_TOTAL = _TOTAL.named("total").shared().where(_may_overflow, "it needs no bound")
_SMALL = ir.Pattern(
    test=lambda x: x.constant is not None and bool(np.all(np.abs(x.constant / 2**29) < 1))
)


@ir.rule(p.MIN(p.MAX(_TOTAL, _SMALL.named("low")).shared(), _SMALL.named("high")))
def _clamp_total(b: ir.Builder, match: ir.Match) -> ir.Value:
    return b.clamp(_saturated(b, match.op("total")), match["low"], match["high"])


@ir.rule(
    ir.operation([p.MIN, p.MAX, p.LESS, p.LESS_EQUAL], _TOTAL, _SMALL.named("bound"))
    | ir.operation([p.LESS, p.LESS_EQUAL], _SMALL.named("bound"), _TOTAL)
)
def _compare_total(b: ir.Builder, match: ir.Match) -> ir.Value:
    """As in positions that are counted from a mask: `max(cumsum(mask) - 1, 0)`."""
    op, total, bound = match.root, match["total"], match["bound"]
    near = _saturated(b, match.op("total"))
    y = b.emit(op.primitive, *(near if x is total else x for x in op.inputs))
    return y if y.dtype == bool else b.where(b.equal(y, bound), bound, total)


def _clamp_factors(graph: ir.Graph) -> ir.Graph:
    """As of two masks, whose product is only tested or looked up."""
    spans = integer_spans(graph)

    @ir.rule(p.MUL(_IS_WIDE, _IS_WIDE))
    def clamp(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        low, high = spans.get(match.root.output, (-np.inf, np.inf))
        if (most := max(-low, high, 1)) > 2**15:
            return None
        return b.mul(*(b.clamp(x, -int(most), int(most)) for x in match.root.inputs))

    return applying(clamp)(graph)


def bound_early(graph: ir.Graph) -> ir.Graph:
    reordering = applying(_compare_first, _remainders_first, _distance, _cast_once)
    totals = applying(_clamp_total), remove_dead_code, applying(_compare_total)
    return run_passes(graph, [_clamp_factors, until_stable(reordering, remove_dead_code), *totals])
