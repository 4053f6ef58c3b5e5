"""Says a QDQ group of a float16 model in float32, so that it can be fused like any other.

That drops float16's roundings, so it is done only where they amount to less than an output step.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, integer_range, is_integer
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Rule, constant
from quantir.runtime.ir.rewriting import Missed, Rewriter
from quantir.runtime.passes.driver import Pass, applying

_ROUNDING, _SMALLEST, _LARGEST = 2.0**-11, 2.0**-25, 65504.0
_MOST_OPERATIONS = 64
_ARITHMETIC = p.ADD, p.SUB, p.MUL, p.DIV, p.NEG, p.CAST, p.CONV, p.MATMUL, p.EINSUM, p.COL2IM


class _Sizes(NamedTuple):
    """What is known of the magnitudes in a tensor."""

    offset: float
    """The largest, apart from sums of products. Those matter only within the output's range."""
    noise: float = 0
    """How far float16's roundings have moved it."""
    ceiling: float = math.inf
    """A value that would be this large may have overflowed on the way."""


_WIDENED = p.QUANTIZE(p.CAST().named("x").shared(), constant("scale"))  # by QuantizeLinear itself


def widen_groups(missed: Missed, but: Container[Origin | None] = ()) -> Pass:
    """All of them, `but` those that end in these nodes."""
    ends = p.QUANTIZE("x", constant("scale"), fixed=False) | _WIDENED
    wanted = Rule(ends, lambda b, match: None if b.origin in but else _in_float32(b, match))

    def widen(graph: Graph) -> Graph:
        has_halves = any(op.output.dtype == FLOAT16 for op in graph.walk())
        return applying(wanted, missed=missed)(graph) if has_halves else graph

    return widen


def _in_float32(b: Rewriter, match: Match) -> Value | None:
    ops: dict[Op, None] = {}
    if not _gather(b, match["x"], ops) or all(op.output.dtype != FLOAT16 for op in ops):
        return None
    sizes: dict[Value, _Sizes] = {}
    for op in ops:
        sizes[op.output] = _rounded(op, _sizes(op, sizes))
    found, step = sizes[match["x"]], np.asarray(match["scale"].constant, FLOAT64)
    if not (found.noise <= step.min(initial=1) and 256 * step.max() + found.offset < found.ceiling):
        b.origin = next((op.origin for op in reversed(ops) if op.primitive is not p.CAST), b.origin)
        raise NoMatchError("float16's roundings on the way may amount to more than a step")
    wide: dict[Value, Value] = {}

    def widened(value: Value) -> Value:
        return wide.get(value) or (b.cast(value, FLOAT32) if value.dtype == FLOAT16 else value)

    for op in (*ops, match.root):
        b.origin, operands = op.origin, list(map(widened, op.inputs))
        if op.primitive is p.CAST:
            wide[op.output] = b.cast(operands[0], FLOAT32)
        elif op is match.root:
            wide[op.output] = b.emit(p.QUANTIZE, *operands, **{**op.attributes, "fixed": False})
        else:
            wide[op.output] = b.emit(op.primitive, *operands, **op.attributes)
    return wide[match.root.output]


def _gather(b: Rewriter, value: Value, ops: dict[Op, None], depth: int = 0) -> bool:
    """Whether it is made from codes and constants by operations that fusion knows."""
    op = b.uses.producers.get(value)
    if value.dtype not in (FLOAT16, FLOAT32):
        return value.dtype.kind != "f"
    if value.constant is not None or op in ops:
        return True
    if op is None or max(depth, len(ops)) > _MOST_OPERATIONS or not _is_known(op):
        return False
    if not all(_gather(b, each, ops, depth + 1) for each in op.inputs):
        return False
    ops[op] = None
    return True


def _is_known(op: Op) -> bool:
    if op.primitive in (p.DEQUANTIZE, p.CAST) and op["x"].dtype not in (FLOAT16, FLOAT32):
        return is_integer(op["x"].dtype) and not op.attributes.get("fixed")
    if op.primitive in (p.MUL, p.DIV):
        return any(x.constant is not None for x in op.inputs[op.primitive is p.DIV :])
    return op.primitive in _ARITHMETIC or bool(op.carried) or _is_mean(op)


def _is_mean(op: Op) -> bool:
    return op.primitive is p.AVERAGE_POOL or op.attributes.get("kind") is p.Reduction.MEAN


def _sizes(op: Op, known: dict[Value, _Sizes]) -> _Sizes:
    def of(value: Value) -> _Sizes:
        if value.constant is not None:
            return _Sizes(float(np.abs(value.constant.astype(FLOAT64)).max(initial=0)))
        return known.get(value) or _Sizes(max(map(abs, integer_range(value.dtype))))

    primitive = op.primitive
    if primitive is p.DEQUANTIZE:
        span, scale = of(op["x"]).offset + of(op["x_zero_point"]).offset, of(op["x_scale"])
        if op["x"].dtype.kind == "u":
            span = max(of(op["x"]).offset, of(op["x_zero_point"]).offset)
        return _Sizes(span * scale.offset, span * scale.noise)
    if primitive in (p.MUL, p.DIV):
        data, factor = op.inputs if op["b"].constant is not None else op.inputs[::-1]
        gains = np.abs(primitive.compute(np.ones(()), np.asarray(factor.constant, FLOAT64)))
        (offset, noise, ceiling), most = of(data), gains.max(initial=0)
        return _Sizes(offset * most, noise * most, ceiling * gains[gains > 0].min(initial=most))
    if primitive in (p.CONV, p.MATMUL, p.EINSUM):
        if len(op.inputs) < 2 or any(of(x).ceiling < _LARGEST for x in op.inputs) or not op.terms:
            return _Sizes(0, math.inf)
        # The terms' errors are independent. This is some deviations, with every input at its end.
        x, w, *bias = map(of, op.inputs)
        noise = math.sqrt(op.terms) * (x.noise * w.offset + w.noise * x.offset) / 2
        return _Sizes(sum(each.offset for each in bias), noise + sum(each.noise for each in bias))
    places = op.carried or range(1 + (primitive in (p.ADD, p.SUB)))
    offsets, noises, ceilings = zip(*(of(op.inputs[place]) for place in places), strict=True)
    if primitive is p.COL2IM:
        return _Sizes(offsets[0], noises[0] * math.prod(op.attributes["window"].kernel) ** 0.5)
    if primitive in (p.MIN, p.MAX):  # a far bound is never reached
        offsets = tuple(x for x in offsets if x < _LARGEST) or offsets
    join = sum if primitive in (p.ADD, p.SUB) else max
    return _Sizes(join(offsets), join(noises), min(ceilings))


def _rounded(op: Op, sizes: _Sizes) -> _Sizes:
    is_exact = op.carried or (op.primitive is p.CAST and op["x"].dtype.itemsize == 1)
    if op.output.dtype != FLOAT16 or is_exact:
        return sizes
    noise = sizes.offset * _ROUNDING + _SMALLEST if sizes.offset < _LARGEST else math.inf
    return _Sizes(sizes.offset, sizes.noise + noise, min(sizes.ceiling, _LARGEST))
