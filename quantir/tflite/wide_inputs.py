"""Lets a file take token ids and masks as int64, which TFLite Micro can only compare.

A number is found by its place among all the candidates that the model can tell apart.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import sizes
from quantir.tflite.instructions import BOOL, INT8, INT32, INT64, emit, indices, typed

_MOST_CANDIDATES, _MOST_COMPARISONS = 2**20, 2**26
_AT_ONCE = 2**16  # comparisons, each of which takes two bytes of the arena
_FEWEST_AT_ONCE = 256  # candidates


class _Span(NamedTuple):
    """Clamping a tensor to this changes no result. By default, nothing reads the tensor."""

    low: float = math.inf
    high: float = -math.inf


_ALL = _Span(-math.inf, math.inf)


def with_int64_inputs(selected: ir.Graph, lowered: ir.Graph) -> ir.Graph:
    """`selected` has int32 in the place of int64, and keeps that for too many candidates."""
    b, spans, inputs = ir.Builder(), _spans(lowered), list(selected.inputs)
    for place, (wide, narrow) in enumerate(zip(lowered.inputs, selected.inputs, strict=True)):
        low, high = spans[wide] if spans[wide] != _Span() else (0, 0)
        most = min(_MOST_CANDIDATES, _MOST_COMPARISONS / math.prod(sizes(wide)))
        if wide.dtype == INT64 and high - low <= most and max(-low, high) < 2**31:
            inputs[place] = b.input(wide.name, INT64, wide.shape)
            found = _search(b, inputs[place], int(low), int(high))
            emit(b, "RESHAPE", [found, indices(sizes(narrow))], narrow.type)
            b.ops[-1] = replace(b.ops[-1], outputs=(narrow,))
    return replace(selected, inputs=tuple(inputs), ops=(*b.ops, *selected.ops))


def _search(b: ir.Builder, x: ir.Value, low: int, high: int) -> ir.Value:
    """A vector of `clamp(x, low, high)` as int32."""
    count, found = math.prod(sizes(x)), indices(low)
    column = emit(b, "RESHAPE", [x, indices([count, 1])], typed(INT64, (count, 1)))
    width, vector = max(_AT_ONCE // count, _FEWEST_AT_ONCE), typed(INT32, [count])
    for start in range(low, max(high, low + 1), width):
        # The last one is reached by any number, so the first hit counts those that it passed.
        candidates = np.array([[*range(start, min(start + width, high)), 2**63 - 1]], INT64)
        shape = count, candidates.size
        hits = emit(b, "LESS_EQUAL", [column, b.constant(candidates)], typed(BOOL, shape))
        hits = emit(b, "CAST", [hits], typed(INT8, shape))
        passed = emit(b, "ARG_MAX", [hits, indices(1)], vector, OutputType=INT32)
        found = emit(b, "ADD", [passed, found], vector)
    return found


def _spans(graph: ir.Graph) -> dict[ir.Value, _Span]:
    spans = defaultdict(_Span, dict.fromkeys(graph.outputs, _ALL))
    for op in reversed(graph.ops):
        for place, x in enumerate(op.inputs):
            if x.dtype in (INT32, INT64) and x.constant is None:
                low, high = _needed(op, place, spans[op.outputs[0]])
                spans[x] = _Span(min(spans[x].low, low), max(spans[x].high, high))
    return spans


def _needed(op: ir.Op, place: int, result: _Span) -> _Span:
    """Of one operand, given what the readers of the result need. A wrong index has no result."""
    primitive, x = op.primitive, op.inputs[place]
    if primitive in (p.GATHER, p.GATHER_ELEMENTS) and place:
        size = op["x"].size(op.attributes["axis"])
        return _Span(-size, size - 1)
    if primitive is p.CAST:
        return {BOOL: _Span(-1, 1), INT32: result, INT64: result}.get(op.output.dtype, _ALL)
    if place in op.carried and (ir.Trait.MOVES in primitive.traits or primitive is p.WHERE):
        return result
    stored = [each.constant for each in op.inputs if each.constant is not None]
    if len(stored) != 1 or not stored[0].size or len(op.inputs) != 2:
        return _ALL
    least, most = int(stored[0].min()), int(stored[0].max())
    if primitive is p.SUB and x is op.inputs[1]:
        return _Span(least - result.high, most - result.low)
    return {
        **dict.fromkeys((p.EQUAL, p.LESS, p.LESS_EQUAL), _Span(least - 1, most + 1)),
        p.ADD: _Span(result.low - most, result.high - least),
        p.SUB: _Span(result.low + least, result.high + most),
        p.MAX: _Span(max(result.low, least), max(result.high, least)),
        p.MIN: _Span(min(result.low, most), min(result.high, most)),
    }.get(primitive, _ALL)
