"""Lets a file take token ids and masks as int64, which TFLite Micro can only compare.

A number is found by its place among all the candidates that the model can tell apart.
"""

import math
from dataclasses import replace

import numpy as np

from quantir import ir
from quantir.legalizing import integer_spans, sizes
from quantir.tflite.instructions import BOOL, INT8, INT32, INT64, emit, indices, typed

_MOST_CANDIDATES, _MOST_COMPARISONS = 2**20, 2**26
_AT_ONCE = 2**16  # comparisons, each of which takes two bytes of the arena
_FEWEST_AT_ONCE = 256  # candidates


def with_int64_inputs(selected: ir.Graph, lowered: ir.Graph) -> ir.Graph:
    """`selected` has int32 in the place of int64, and keeps that for too many candidates."""
    b, spans, inputs = ir.Builder(), integer_spans(lowered), list(selected.inputs)
    for place, (wide, narrow) in enumerate(zip(lowered.inputs, selected.inputs, strict=True)):
        low, high = spans.get(wide, (0, 0))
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
