"""Products and pools, of codes and of floats."""

import math
from typing import Any

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import is_uniform, require, sizes, stored, with_plain_codes
from quantir.tosa.operators import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT48,
    LONGEST_WINDOW,
    emit,
    typed,
)


def _zero_points(b: ir.Builder, op: ir.Op) -> list[ir.Value]:
    """Floats have them too."""
    given = [op.operands.get(f"{name}_zero_point", b.like(0, op[name])) for name in "xw"]
    same = op["x"].dtype == op["w"].dtype != INT16
    plain = (same or op.output.dtype == INT48) and all(map(is_uniform, given))
    require(plain, "TOSA's products take one stored zero point for each operand")
    return [b.constant(stored(each).ravel()[:1]) for each in given]


def _geometry(op: ir.Op) -> dict[str, Any]:
    window, pairs = op.attributes["window"], zip(sizes(op["x"]), sizes(op.output), strict=True)
    pads, spans = np.reshape(window.pads, (2, -1)).T, list(map(window.span, range(window.rank)))
    old, new = np.transpose(list(pairs)[1:-1])
    exact = (new - 1) * window.strides + spans == old + pads.sum(1)
    require(exact.all() and window.auto_pad is p.AutoPad.NOTSET, "its strides do not divide")
    reach = np.multiply(window.kernel, window.dilations).max()
    require(max(reach, *window.pads, *window.strides) <= LONGEST_WINDOW, "its window is too large")
    return {"pad": pads.ravel(), "stride": np.array(window.strides)}


@ir.rule(ir.operation([p.CONV, p.CONV_INTEGER], "x", channels_last=True))
def _convolution(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    op, y, w = match.root, match.root.output, match.root["w"]
    window, groups = op.attributes["window"], op.attributes["group"]
    require(window.rank in (2, 3), "TOSA's convolutions have at most three dimensions")
    operator = f"conv{window.rank}d"
    if groups > 1:
        if (window.rank, w.dim(-1)) != (2, 1):
            return None
        operator = "depthwise_conv2d"
        w = b.reshape(b.move_axis(w, 0, 2), [*window.kernel, groups, -1])
    operands = op["x"], w, op.operands.get("bias", b.constant([0], y.dtype)), *_zero_points(b, op)
    options = {**_geometry(op), "dilation": np.array(window.dilations), "acc_type": y.dtype}
    return emit(b, operator, operands, y.type, **options)


@ir.rule(ir.operation([p.MATMUL, p.MATMUL_INTEGER], "x"))
def _matmul(b: ir.Builder, match: ir.Match) -> ir.Value:
    """TOSA's takes two equally long batches of matrices."""
    op, y = match.root, match.root.output
    if y.dtype == INT48:
        fits = op["x"].dtype == op["w"].dtype and not stored(op["bias"]).any()
        require(fits, "TOSA's product of int16 matrices has no bias")
    x, w = b.unsqueeze(op["x"], [0] * (op["x"].rank == 1)), op["w"]
    w = b.unsqueeze(w, [1] * (w.rank == 1))
    depth, columns = sizes(w)[-2:]
    if (count := math.prod(sizes(w)[:-2])) > 1:
        batch = np.broadcast_shapes(sizes(x)[:-2], sizes(w)[:-2])
        x, w = (b.broadcast(each, [*batch, 1, 1]) for each in (x, w))
        count = math.prod(batch)
    x, w = b.reshape(x, [count, -1, depth]), b.reshape(w, [count, depth, columns])
    result = typed(y.dtype, (count, x.size(1), columns))
    sums = emit(b, "matmul", [x, w, *_zero_points(b, op)], result)
    bias = None if y.dtype == INT48 else op.operands.get("bias")
    return b.add(b.reshape(sums, sizes(y)), bias)


@ir.rule(ir.operation([p.MAX_POOL, p.AVERAGE_POOL, p.INTEGER_AVERAGE_POOL], channels_last=True))
def _pool(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, x, window = match.root, match.root["x"], match.root.attributes["window"]
    require(window.dilations == (1, 1), "TOSA's pools have two dimensions, and no dilation")
    require(np.less(window.pads, window.kernel * 2).all(), "a window sees only padding")
    options = {"kernel": np.array(window.kernel), **_geometry(op)}
    if op.primitive is p.MAX_POOL:
        y = emit(b, "max_pool2d", [x], op.output.type, **options)
        if x.dtype.kind != "f":
            return y
        # IREE starts from the largest float, which would hide a window that is all masked.
        others = b.cast(b.emit(p.NOT, b.equal(x, -np.inf)), INT8)
        return b.where(b.less(0, b.emit(p.MAX_POOL, others, **op.attributes)), y, -np.inf)
    require(not (op.attribute("count_pads") and any(window.pads)), "TOSA counts no padding")
    # It divides by a reciprocal of 30 bits, which must still tell a mean from a tie.
    exact = x.dtype == FLOAT32 or math.prod(window.kernel) << 8 * x.dtype.itemsize < 2**30
    require(exact, "its window is too large")
    zero, sums = b.constant([0], x.dtype), FLOAT32 if x.dtype == FLOAT32 else INT32
    return emit(b, "avg_pool2d", [x, zero, zero], op.output.type, acc_type=sums, **options)


RULES = _convolution, _matmul, with_plain_codes, _pool
