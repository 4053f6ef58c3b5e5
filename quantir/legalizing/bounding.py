"""Reorders int64 arithmetic so that a clamp or a remainder comes before what could pass 32 bits.

An index such as `clip(position + 1, 0, 8)` can then be narrowed for every int32 position.
"""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, until_stable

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


bound_early = until_stable(applying(_compare_first, _remainders_first, _distance), remove_dead_code)
