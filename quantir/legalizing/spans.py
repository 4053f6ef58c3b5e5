"""Finds which values of an integer tensor the rest of a graph can tell apart."""

import math
from typing import NamedTuple

from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.ir.dtypes import BOOL, INT64


class Span(NamedTuple):
    """Clamping a tensor to this changes no result."""

    low: float
    high: float


_ALL = Span(-math.inf, math.inf)


def integer_spans(graph: ir.Graph) -> dict[ir.Value, Span]:
    """For each computed or fed int64 tensor that is read. Narrower arithmetic may wrap."""
    spans = dict.fromkeys(graph.outputs, _ALL)
    for op in reversed(graph.ops):
        for place, x in enumerate(op.inputs):
            if x.dtype == INT64 and x.constant is None:
                needed = _needed(op, place, spans.get(op.outputs[0], _ALL))
                lows, highs = zip(needed, spans.get(x, needed), strict=True)
                spans[x] = Span(min(lows), max(highs))
    return spans


def _needed(op: ir.Op, place: int, result: Span) -> Span:
    """Of one operand, given what the readers of the result need. A wrong index has no result."""
    primitive, x = op.primitive, op.inputs[place]
    if primitive in (p.GATHER, p.GATHER_ELEMENTS) and place:
        size = op["x"].dim(op.attributes["axis"])
        return Span(-size, size - 1) if isinstance(size, int) else _ALL
    if primitive is p.CAST:
        return {BOOL: Span(-1, 1), INT64: result}.get(op.output.dtype, _ALL)
    if place in op.carried and (ir.Trait.MOVES in primitive.traits or primitive is p.WHERE):
        return result
    stored = [each.constant for each in op.inputs if each.constant is not None]
    if primitive is p.MUL and not stored:  # a stored factor may be a hash's, which wraps
        most = max(-result.low, result.high, 1)
        return Span(-most, most)
    if len(stored) != 1 or not stored[0].size or len(op.inputs) != 2:
        return _ALL
    least, greatest = int(stored[0].min()), int(stored[0].max())
    if primitive is p.SUB and x is op.inputs[1]:
        return Span(least - result.high, greatest - result.low)
    return {
        **dict.fromkeys((p.EQUAL, p.LESS, p.LESS_EQUAL), Span(least - 1, greatest + 1)),
        p.ADD: Span(result.low - greatest, result.high - least),
        p.SUB: Span(result.low + least, result.high + greatest),
        p.MAX: Span(max(result.low, least), max(result.high, least)),
        p.MIN: Span(min(result.low, greatest), min(result.high, greatest)),
    }.get(primitive, _ALL)
