"""Computes in int32 what a graph has in int64, wherever that gives the same numbers.

An int64 input or output becomes an int32 one. Sums and products keep their low 32 bits even if they
overflow, which is all that an index needs. For any other use a value must be proved to fit.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from quantir import UnsupportedError, ir
from quantir.ir import primitives as p
from quantir.legalizing.bounding import bound_early
from quantir.legalizing.operands import require, sizes
from quantir.runtime.ir.dtypes import FLOAT32, INT32, INT64, integer_range
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes, until_stable

_ANY = integer_range(INT64)
_MODULAR: dict[ir.Primitive, Callable[..., int]] = {
    p.ADD: operator.add,
    p.SUB: operator.sub,
    p.MUL: operator.mul,
    p.NEG: operator.neg,
}
_NO_LARGER = p.MOD, p.FMOD, p.DIV, p.SIGN, p.LESS, p.LESS_EQUAL
_EXTREMES = p.Reduction.MIN, p.Reduction.MAX
_UNPROVED = "its int64 numbers may not fit int32: compute them in int32 in the model"

WIDENED = ir.Primitive(
    "widened",
    lambda x, *, ends: replace(x.type, dtype=INT64),
    lambda x, *, ends: x.astype(INT64),
    foldable=False,
    meaning="The int64 numbers within `ends` whose low 32 bits `x` has.",
)
NARROWED = ir.Primitive(
    "narrowed",
    lambda x: replace(x.type, dtype=INT32),
    lambda x: x.astype(INT32),
    foldable=False,
    meaning="An int64 output as int32, which it must be proved to fit.",
)


def widened(b: ir.Builder, x: ir.Value, ends: tuple[int, int]) -> ir.Value:
    """An int32 result in the place of an int64 one. Its readers look through this."""
    return b.emit(WIDENED, x, ends=ends)


def narrow_indices(graph: ir.Graph) -> ir.Graph:
    """Shapes and axes stay int64, and so does what gives positions, such as `top_k`."""

    @ir.rule(ir.operation([p.ARG_EXTREME, p.TOP_K], "x"))
    def bound_positions(b: ir.Builder, match: ir.Match) -> list[ir.Value]:
        op = match.root
        *values, places = b.emit_many(op.primitive, *op.inputs, **op.attributes)
        ends = 0, sizes(op["x"])[op.attributes["axis"]]
        return [*values, widened(b, b.cast(places, INT32), ends)]

    @ir.rule(ir.operation([WIDENED, NARROWED], "x"))
    def as_cast(b: ir.Builder, match: ir.Match) -> ir.Value:
        op = match.root
        if not _fits(op.attributes.get("ends", _ANY)):
            raise UnsupportedError(f"{op.where}: {_UNPROVED}")
        return b.cast(op["x"], INT64)

    narrowing = until_stable(applying(narrow), remove_dead_code)
    return run_passes(graph, [int32_edges, applying(bound_positions), narrowing, applying(as_cast)])


def int32_edges(graph: ir.Graph) -> ir.Graph:
    graph = bound_early(graph)
    front, back, makers = ir.Builder(), ir.Builder(), ir.Uses(graph).producers

    def entering(x: ir.Value) -> ir.Value:
        given = front.input(x.name, INT32, x.shape)
        front.record(ir.Op(WIDENED, (given,), {"ends": integer_range(INT32)}, (x,)))
        return given

    def leaving(y: ir.Value) -> ir.Value:
        back.origin = makers[y].origin if y in makers else None
        return back.emit(NARROWED, y)

    inputs = tuple(entering(x) if x.dtype == INT64 else x for x in graph.inputs)
    outputs = tuple(leaving(y) if y.dtype == INT64 else y for y in graph.outputs)
    ops = (*front.ops, *graph.ops, *back.ops)
    return replace(graph, inputs=inputs, ops=ops, outputs=outputs, tensors={})


@ir.rule(ir.operation())
def narrow(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """An operation whose int64 operands are constants, or have been narrowed."""
    op, operands = match.root, match.root.operands
    every = ir.Trait.ELEMENTWISE in op.primitive.traits or op.primitive is p.CONCAT
    data = {name: x for name, x in operands.items() if every or name in ("x", "fill")}
    wide = {n: x for n, x in operands.items() if x.dtype == INT64 and n in (*data, "indices")}
    if op.subgraphs() or not (wide or (op.primitive is p.CAST and op.output.dtype == INT64)):
        return None
    for name, x in wide.items():
        if earlier := match.uses.made_by(x, WIDENED):
            operands[name] = earlier["x"]
        elif x.constant is not None:
            operands[name] = b.constant(x.constant, INT32)
        else:
            return None
    ranges = {name: _range(x, match.uses) for name, x in data.items()}
    if (found := _result(op, list(ranges.values()))) is None:
        return None
    ends, modular = found
    require(modular or all(_fits(ranges[name]) for name in wide.keys() & data), _UNPROVED)
    if op.primitive in (p.CAST, NARROWED):
        y = _low_bits(b, operands["x"])
    else:
        y = b.emit(op.primitive, *operands.values(), **op.attributes)
    if op.output.dtype != INT64:
        return b.cast(y, op.output.dtype)
    return widened(b, y, ends) if y.dtype == INT32 else y


def _low_bits(b: ir.Builder, x: ir.Value) -> ir.Value:
    """A back end's own cast would saturate a large float."""
    if x.dtype == FLOAT32:
        x = b.sub(x, b.mul(b.emit(p.ROUND, b.mul(x, 2.0**-32)), 2.0**32))
        x = b.where(b.less(x, 2.0**31), x, -(2.0**31))
    return b.cast(x, INT32)


def _fits(ends: tuple[int, int]) -> bool:
    return ends[0] >= -(2**31) and ends[1] < 2**31


def _range(x: ir.Value, uses: ir.Uses) -> tuple[int, int]:
    if op := uses.made_by(x, WIDENED):
        low, high = op.attributes["ends"]
        return low, high
    if x.dtype.kind not in "iu":
        return (0, 1) if x.dtype == bool else _ANY
    if x.constant is None:
        return integer_range(x.dtype)
    return (int(x.constant.min()), int(x.constant.max())) if x.constant.size else (0, 0)


def _result(op: ir.Op, ranges: list[tuple[int, int]]) -> tuple[tuple[int, int], bool] | None:
    """Its lowest and highest value, and whether its low bits need only those of the operands."""
    primitive, kind = op.primitive, op.attributes.get("kind")
    ends, modular = [0, *(end for each in ranges for end in each)], False
    if primitive in _MODULAR or primitive in (p.MIN, p.MAX):
        function = _MODULAR.get(primitive, min if primitive is p.MIN else max)
        ends, modular = [function(*corner) for corner in product(*ranges)], primitive in _MODULAR
    elif kind is p.Reduction.SUM or (primitive is p.CUMULATE and not op.attributes["product"]):
        ends, modular = [end * math.prod(sizes(op["x"])) for end in ends], True
    elif ir.Trait.SELECTS in primitive.traits or primitive in (p.CONCAT, p.PAD, p.WHERE, p.CAST):
        modular = primitive is not p.CAST or (
            op.output.dtype.kind in "iu" and op.output.dtype != np.uint64
        )
    elif primitive is p.MOD and ranges[1][0] > 0:
        ends = [0, ranges[1][1] - 1]
    elif primitive is p.EQUAL:
        modular = all(abs(first - second) < 2**32 for first, second in product(*ranges))
    elif primitive is p.ABS or (primitive is p.DIV and ranges[1][0] < 0):
        ends += [-end for end in ends]
    elif primitive not in (*_NO_LARGER, NARROWED, p.ARG_EXTREME) and kind not in _EXTREMES:
        return None
    return (min(ends), max(ends)), modular
