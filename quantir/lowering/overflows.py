"""Bounds the integer sums, so that no rescale shifts one out of its 32 bits."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64, INT16, INT32, INT64, Array, integer_range
from quantir.runtime.ir.graph import Op, Origin, Value
from quantir.runtime.ir.patterns import Match, constant, operation, rule
from quantir.runtime.ir.rewriting import Rewrite, Rewriter
from quantir.runtime.ir.types import element_count
from quantir.runtime.passes.driver import Pass, rule_pass
from quantir.runtime.passes.qdq.requantizing import stored

_LIMIT = 2**31 - 1


def saturate_rescales(wrapping: dict[Origin | None, str]) -> Pass:
    """`wrapping` gets the products whose sums can wrap, as they do in the model itself."""
    return rule_pass(lambda graph: _rules(wrapping))


def _rules(wrapping: dict[Origin | None, str]) -> list[Rewrite]:
    largest: dict[Value, Array] = {}

    @rule(operation())
    def bound(b: Rewriter, match: Match) -> None:
        op = match.root
        if op.output.dtype == INT64:
            return  # fusion has seen to it that such sums fit 48 bits
        if op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER):
            if (sums := largest_sums(op)) is None:
                wrapping[op.origin] = "its sums have an unknown length, and wrap at 32 bits"
            elif (most := sums.max(initial=0)) > _LIMIT:
                wrapping[op.origin] = f"its sums can reach {most:,.0f}, and wrap at 32 bits"
            else:
                largest[op.output] = sums
        elif op.primitive in (p.ADD, p.SUB, p.MUL) and all(v in largest for v in op.inputs):
            first, second = (largest[value] for value in op.inputs)
            largest[op.output] = first * second if op.primitive is p.MUL else first + second
        elif op.primitive is p.REDUCE and op.output.dtype == INT32 and "axes" in op.operands:
            count = element_count([op["x"].dim(axis) for axis in op["axes"].ints() or ()])
            cast = b.uses.made_by(op["x"], p.CAST)
            span = 65535.0 if cast and cast["x"].dtype == INT16 else 255.0
            largest[op.output] = np.asarray(span * (count or _LIMIT))

    @rule(p.RESCALE("x", constant("zero point"), constant("multiplier"), constant("shift")))
    def clamp(b: Builder, match: Match) -> Value | None:
        """What the left shift would wrap is far beyond the codes, so it saturates if clamped."""
        op, x = match.root, match["x"]
        if match["multiplier"].dtype == INT16:
            return None
        zero_point, multiplier, shift = (stored(each).astype(INT64) for each in op.inputs[1:4])
        left_shift = op.attributes["left_shift"]
        reach = largest.get(x, _span(x, match["zero point"]).max())
        if op.output.dtype == INT32:
            largest[op.output] = reach * multiplier * 2.0 ** (left_shift - shift)
        lift = np.maximum(31 - shift, 0) + left_shift
        if not np.any((lift > 0) & (reach > _LIMIT >> lift)):
            return None
        ends = (zero_point + sign * (_LIMIT >> lift) for sign in (-1, 1))
        low, high = (b.constant(np.clip(end, *integer_range(x.dtype)), x.dtype) for end in ends)
        return b.emit(p.RESCALE, b.clamp(x, low, high), *op.inputs[1:], **op.attributes)

    return [bound, clamp]


def _span(codes: Value, zero_point: Value) -> Array:
    """How far codes can be below their zero point, and how far above."""
    low, high = integer_range(codes.dtype)
    zeros = np.array([low, high]) if zero_point.constant is None else zero_point.constant
    return np.array([int(zeros.max()) - low, high - int(zeros.min())], FLOAT64)


def largest_sums(op: Op) -> Array | None:
    """The largest magnitude for each channel, in a shape that broadcasts against the sums."""
    w, is_conv = op["w"], op.primitive is not p.MATMUL_INTEGER
    if w.shape is None or (terms := op.terms) is None:
        return None
    below, above = _span(op["x"], op["x_zero_point"])
    bias = op.operands.get("bias")
    offset = np.asarray(0 if bias is None or bias.constant is None else bias.constant, FLOAT64)
    codes, zero_point = w.constant, op["w_zero_point"].constant
    if codes is None or zero_point is None:
        bound = terms * max(below, above) * _span(w, op["w_zero_point"]).max() + np.abs(offset)
    else:
        matrix = codes.reshape(len(codes), int(terms)).T if is_conv else codes
        centered = matrix.astype(INT16 if matrix.itemsize == 1 else INT32) - zero_point
        plus = centered.clip(0).sum(-2, FLOAT64, keepdims=True)
        minus = plus - centered.sum(-2, FLOAT64, keepdims=True)
        highest, lowest = plus * above + minus * below, plus * below + minus * above
        bound = np.maximum(highest + offset, lowest - offset)
    spatial = w.rank - 2 if is_conv and not op.attribute("channels_last") else 0
    return np.reshape(bound, (-1, *[1] * spatial)) if is_conv else np.asarray(bound)
