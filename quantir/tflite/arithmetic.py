"""The operators on floats, and on integers that are not codes."""

import math

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import require, sizes, stored, widened
from quantir.tflite.instructions import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    along_last,
    emit,
    indices,
    require_narrow,
    typed,
)
from quantir.tflite.integer_layers import batch_matmul, bilinear
from quantir.tflite.windows import average_pool, float_convolution, max_pool

_ELEMENTWISE = {
    **{each: each.name.upper() for each in (p.ADD, p.SUB, p.MUL, p.DIV, p.NEG, p.ABS, p.SQRT)},
    **{each: each.name.upper() for each in (p.CEIL, p.FLOOR, p.ROUND, p.EXP, p.LOG, p.TANH)},
    **{each: each.name.upper() for each in (p.COS, p.SIN, p.EQUAL, p.LESS, p.LESS_EQUAL)},
    p.MOD: "FLOOR_MOD",
    p.MAX: "MAXIMUM",
    p.MIN: "MINIMUM",
    p.AND: "LOGICAL_AND",
    p.OR: "LOGICAL_OR",
    p.XOR: "NOT_EQUAL",
    p.NOT: "LOGICAL_NOT",
    p.SIGMOID: "LOGISTIC",
}
_REDUCTIONS = {
    p.Reduction.SUM: "SUM",
    p.Reduction.MEAN: "MEAN",
    p.Reduction.MAX: "REDUCE_MAX",
    p.Reduction.MIN: "REDUCE_MIN",
}
_OF_CODES = "ADD", "SUB", "MUL", "SUM", "MEAN"  # on codes they saturate, where ONNX's wrap


@ir.rule(ir.operation(_ELEMENTWISE, "x"))
def _elementwise(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, operator = match.root, _ELEMENTWISE[match.root.primitive]
    _require_plain(operator, match["x"])
    return emit(b, operator, op.inputs, op.output.type)


def _require_plain(operator: str, x: ir.Value) -> None:
    require_narrow(x)
    is_plain = x.dtype not in (INT8, INT16) or operator not in _OF_CODES
    require(is_plain, f"TFLite has no {operator} of plain {x.dtype}")


@ir.rule(p.CAST("x"))
def _cast(b: ir.Builder, match: ir.Match) -> ir.Value:
    return emit(b, "CAST", [match["x"]], match.root.output.type)


@ir.rule(p.REDUCE("x"))
def _reduce(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, x = match.root, match["x"]
    if (operator := _REDUCTIONS.get(op.attributes["kind"])) is None:
        return None
    _require_plain(operator, x)
    axes = stored(op["axes"], "an axis") if "axes" in op.operands else np.arange(x.rank)
    if not axes.size:
        return x
    operands = x, indices(axes % x.rank)
    return emit(b, operator, operands, op.output.type, KeepDims=op.attributes["keepdims"])


@ir.rule(p.ARG_EXTREME("x", last=False))
def _arg_extreme(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, attributes = match["x"], match.root.attributes
    operator, axis = "ARG_MAX" if attributes["largest"] else "ARG_MIN", attributes["axis"] % x.rank
    result = typed(INT32, np.delete(sizes(x), axis).tolist())
    y = emit(b, operator, [x, indices(axis)], result, OutputType=INT32)
    return widened(b, b.reshape(y, sizes(match.root.output)), (0, x.size(axis)))


@ir.rule(p.CUMULATE("x", ir.constant("axis"), product=False))
def _cumulate(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, attributes = match["x"], match.root.attributes
    operands = x, indices(stored(match["axis"]).item() % x.rank)
    options = {"Exclusive": attributes["exclusive"], "Reverse": attributes["reverse"]}
    return emit(b, "CUMSUM", operands, x.type, (), 1, **options)


@ir.rule(p.SOFTMAX("x"))
def _softmax(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, order = along_last(b, match["x"], match.root.attributes["axis"])
    if match.root.attributes["log"]:
        return b.transpose(emit(b, "LOG_SOFTMAX", [x], x.type), order)
    return b.transpose(emit(b, "SOFTMAX", [x], x.type, Beta=1.0), order)


@ir.rule(p.MATMUL("x", "w"))
def _matmul(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, w, y = match["x"], match["w"], match.root.output
    require(x.dtype == FLOAT32, f"TFLite has no matrix product of {x.dtype}")
    if w.constant is None or w.rank != 2:
        return batch_matmul(b, x, w, y)
    (depth, filters), rows = w.constant.shape, math.prod(sizes(x)[:-1])
    operands = (
        b.reshape(x, [rows, depth]),
        b.constant(w.constant.T),
        b.constant(np.zeros(filters, FLOAT32)),
    )
    return b.reshape(
        emit(b, "FULLY_CONNECTED", operands, typed(FLOAT32, (rows, filters))), sizes(y)
    )


@ir.rule(p.RESIZE("x", "target"))
def _resize(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, x, y, how = match.root, match["x"], match.root.output, match.root.attributes["how"]
    axes, target = list(op.attributes["axes"]), stored(match["target"], "the size")
    old, new = (np.array(sizes(value))[axes] for value in (x, y))
    coordinates = how.coordinate_transformation_mode
    if coordinates == "pytorch_half_pixel" and (new[old != new] > 1).all():
        coordinates = "half_pixel"
    require(
        (x.dtype, how.mode, how.antialias) == (FLOAT32, "linear", False)
        and coordinates in ("half_pixel", "asymmetric", "align_corners")
        and np.array_equal(new, target * old if target.dtype == FLOAT32 else target),
        "TFLite resizes only linearly, by the ratio of the sizes, with three kinds of coordinates",
    )
    changed = np.array(axes)[old != new].tolist()
    return bilinear(b, op, changed, coordinates) if changed else x


@ir.rule(p.ADD("x"))
def add_infinities(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    if match["x"].dtype != FLOAT32:
        return None
    y = emit(b, "ADD", match.root.inputs, match.root.output.type)
    for x in match.root.inputs:
        y = b.where(b.less(float(np.finfo(FLOAT32).max), b.emit(p.ABS, x)), x, y)
    return y


RULES = (
    *(_elementwise, _cast, _reduce, _arg_extreme, _cumulate),
    *(_softmax, _matmul, float_convolution, max_pool, average_pool, _resize),
)
