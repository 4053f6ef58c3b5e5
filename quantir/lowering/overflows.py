"""Finds the sums that some input could take past 32 bits."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT64, INT16, INT32, Array, integer_range
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.types import element_count

_LIMIT = 2**31 - 1
_SOFTMAX_TERMS = 4095  # its sum has 12 bits before the point


def overflows(graph: Graph) -> dict[Origin | None, str]:
    """For a graph with channels first."""
    found: dict[Origin | None, str] = {}
    largest: dict[Value, Array] = {}
    for op in graph.walk():
        if op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER):
            if (bound := _largest_sums(op)) is None:
                found[op.origin] = "the length of its sums is unknown, so they may overflow 32 bits"
                continue
            largest[op.output] = bound
            if bound.max(initial=0) > _LIMIT:
                found[op.origin] = f"its sums can reach {bound.max():,.0f}, which overflows 32 bits"
        elif op.primitive is p.RESCALE:
            lift = (
                np.maximum(31 - np.asarray(op["shift"].constant), 0) + op.attributes["left_shift"]
            )
            if op["x"].dtype != INT32:
                bound = _span(op["x"], op["x_zero_point"]).max(0)
            else:
                bound = largest.get(op["x"], np.zeros(()))
            multiplier = np.asarray(op["multiplier"].constant, FLOAT64)
            largest[op.output] = (
                bound
                * multiplier
                * 2.0 ** (op.attributes["left_shift"] - np.asarray(op["shift"].constant))
            )
            if (lifted := (bound * 2.0**lift).max(initial=0)) > _LIMIT:
                found.setdefault(
                    op.origin,
                    f"its rescale first shifts left, up to {lifted:,.0f}, which overflows 32 bits",
                )
        elif op.primitive in (p.ADD, p.SUB, p.MUL) and all(v in largest for v in op.inputs):
            first, second = (largest[value] for value in op.inputs)
            largest[op.output] = first * second if op.primitive is p.MUL else first + second
        elif op.primitive is p.REDUCE and op.output.dtype == INT32 and "axes" in op.operands:
            count = element_count([op["x"].dim(axis) for axis in op["axes"].ints() or ()])
            largest[op.output] = np.asarray(255.0 * (count or 0))
        elif op.primitive is p.INTEGER_SOFTMAX:
            length = op["x"].dim(op.attributes["axis"])
            if isinstance(length, int) and length > _SOFTMAX_TERMS:
                found[op.origin] = (
                    f"a row of {length:,} nearly equal codes overflows TFLite's 32-bit sum,"
                    " though not quantir's"
                )
    return found


def _span(codes: Value, zero_point: Value) -> Array:
    """How far codes can be below their zero point, and how far above."""
    low, high = integer_range(codes.dtype)
    zeros = np.array([low, high]) if zero_point.constant is None else zero_point.constant
    return np.array([int(zeros.max()) - low, high - int(zeros.min())], FLOAT64)


def _largest_sums(op: Op) -> Array | None:
    """The largest magnitude for each channel, in a shape that broadcasts against the sums."""
    w, is_conv = op["w"], op.primitive is p.CONV_INTEGER
    terms = None if w.shape is None else element_count(w.shape[1:] if is_conv else w.shape[-2:-1])
    if terms is None:
        return None
    below, above = _span(op["x"], op["x_zero_point"])
    bias = op.operands.get("bias")
    offset = np.asarray(0 if bias is None or bias.constant is None else bias.constant, FLOAT64)
    codes, zero_point = w.constant, op["w_zero_point"].constant
    if codes is None or zero_point is None:
        bound = terms * max(below, above) * _span(w, op["w_zero_point"]).max() + np.abs(offset)
    else:
        matrix = codes.reshape(len(codes), terms).T if is_conv else codes
        centered = matrix.astype(INT16 if matrix.itemsize == 1 else INT32) - zero_point
        plus = centered.clip(0).sum(-2, FLOAT64, keepdims=True)
        minus = plus - centered.sum(-2, FLOAT64, keepdims=True)
        highest, lowest = plus * above + minus * below, plus * below + minus * above
        bound = np.maximum(highest + offset, lowest - offset)
    return np.reshape(bound, (-1, *[1] * (w.rank - 2))) if is_conv else np.asarray(bound)
