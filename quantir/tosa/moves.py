"""The operators that only move elements."""

import math

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import (
    INSTRUCTION,
    from_the_start,
    gather_nd_as_gather,
    require,
    sizes,
    stored,
)
from quantir.tosa.operators import INT32, emit, typed


@ir.rule(ir.operation([p.RESHAPE, p.SQUEEZE, p.UNSQUEEZE], "x"))
def _reshape(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, y, earlier = match["x"], match.root.output, match.uses.made_by(match["x"], INSTRUCTION)
    if earlier and earlier.attributes["instruction"].operator == "reshape":
        x = earlier.inputs[0]
    return x if x.shape == y.shape else emit(b, "reshape", [x, b.sizes(sizes(y))], y.type)


@ir.rule(p.TRANSPOSE("x"))
def _transpose(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, y, order = match["x"], match.root.output, match.root.attributes["perm"]
    if (moved := [axis for axis in order if x.dim(axis) != 1]) == sorted(moved):
        return b.reshape(x, sizes(y))
    return emit(b, "transpose", [x], y.type, perms=np.array(order, INT32))


@ir.rule(p.CONCAT())
def _concat(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, y = match.root, match.root.output
    return emit(b, "concat", op.inputs, y.type, axis=np.int32(op.attributes["axis"] % y.rank))


@ir.rule(p.SLICE("x"))
def _slice(b: ir.Builder, match: ir.Match) -> ir.Value:
    """TOSA's has no steps, so those are gathered."""
    op, x, y = match.root, match["x"], match.root.output
    starts = [0] * x.rank
    bounds = (stored(op[name]).tolist() for name in ("axes", "starts", "ends", "steps"))
    for axis, start, end, step in zip(*bounds, strict=True):
        size = sizes(x)[axis]
        places = range(size)[max(start, -size) : end : step]
        if step == 1 or len(places) == 1:
            starts[axis] = places[0]
        else:
            x = b.gather(x, b.constant(places, INT32), axis)
    if x.shape == y.shape:
        return x
    return emit(b, "slice", [x, b.sizes(starts), b.sizes(sizes(y))], y.type)


@ir.rule(p.PAD("x", ir.constant("pads"), "fill"))
def _pad(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, x, fill = match.root, match["x"], match["fill"]
    if fill.constant is None:
        inside = b.broadcast(b.constant(True), sizes(x))
        inside, x = (
            b.emit(p.PAD, v, op["pads"], b.like(0, v), **op.attributes) for v in (inside, x)
        )
        return b.where(inside, x, fill)
    pads = stored(op["pads"]).reshape(2, -1).T.ravel()
    operands = x, b.constant(pads), b.reshape(fill, [1])
    return emit(b, "pad", operands, op.output.type) if pads.any() else x


@ir.rule(p.BROADCAST("x"))
def _broadcast(b: ir.Builder, match: ir.Match) -> ir.Value:
    y = match.root.output
    x = b.reshape(match["x"], sizes(match["x"], y.rank))
    copies = [new // old for new, old in zip(sizes(y), sizes(x), strict=True)]
    return x if x.shape == y.shape else emit(b, "tile", [x, b.sizes(copies)], y.type)


@ir.rule(p.GATHER("x", "indices"))
def _gather(b: ir.Builder, match: ir.Match) -> ir.Value:
    """TOSA's picks rows from a batch of matrices, with indices for each matrix."""
    x, y, shape = match["x"], match.root.output, sizes(match["x"])
    axis = match.root.attributes["axis"] % x.rank
    places = from_the_start(b, match["indices"], b.constant(shape[axis]))
    if (run := places.ints()) and run == tuple(range(run[0], run[-1] + 1)):
        return b.reshape(b.slice(x, axis, run[0], run[-1] + 1), sizes(y))
    require(places.dtype == INT32, "TOSA's indices are int32")
    batch, count, width = map(math.prod, (shape[:axis], sizes(places), shape[axis + 1 :]))
    operands = (
        b.reshape(x, [batch, shape[axis], width]),
        b.broadcast(b.reshape(places, [1, count]), [batch, count]),
    )
    return b.reshape(emit(b, "gather", operands, typed(x.dtype, (batch, count, width))), sizes(y))


RULES = _reshape, _transpose, _concat, _slice, _pad, _broadcast, _gather, gather_nd_as_gather
