"""The operators that only move elements, of any type."""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import INSTRUCTION, from_the_start, gather_in_runs, sizes, stored
from quantir.tflite.instructions import FLOAT32, INT8, INT16, emit, indices, require_narrow

MOST_PARTS, _MOST_COPIES = 10, 1024


def copy(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """`x` in a new tensor with the shape of `y`."""
    require_narrow(x)
    return emit(b, "RESHAPE", [x, indices(sizes(y))], y.type)


@ir.rule(ir.operation([p.RESHAPE, p.SQUEEZE, p.UNSQUEEZE], "x"))
def _reshape(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, earlier = match["x"], match.uses.made_by(match["x"], INSTRUCTION)
    if earlier and earlier.attributes["instruction"].operator == "RESHAPE":
        x = earlier.inputs[0]
    return x if x.shape == match.root.output.shape else copy(b, x, match.root.output)


@ir.rule(p.TRANSPOSE("x"))
def _transpose(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, y, order = match["x"], match.root.output, match.root.attributes["perm"]
    if (moved := [axis for axis in order if x.size(axis) > 1]) == sorted(moved):
        return copy(b, x, y)
    return emit(b, "TRANSPOSE", [x, indices(order)], y.type)


@ir.rule(p.CONCAT())
def _concat(b: ir.Builder, match: ir.Match) -> ir.Value:
    parts, y = match.root.inputs, match.root.output
    return emit(b, "CONCATENATION", parts, y.type, Axis=match.root.attributes["axis"] % y.rank)


@ir.rule(p.SLICE("x"))
def _slice(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, x, y = match.root, match["x"], match.root.output
    starts, steps = np.zeros(x.rank, int), np.ones(x.rank, int)
    for axis, start, step in zip(
        *(stored(op[n]) for n in ("axes", "starts", "steps")), strict=True
    ):
        size = x.size(axis)
        starts[axis] = np.clip(int(start) + size * (start < 0), 0, size - 1)
        steps[axis] = step if y.size(axis) > 1 else 1
    if (steps == 1).all():
        return emit(b, "SLICE", [x, indices(starts), indices(sizes(y))], y.type)
    ends = starts + (np.array(sizes(y)) - 1) * steps + np.sign(steps)
    ends = np.where(ends < 0, -1 - np.array(sizes(x)), ends)  # -1 would be the last element
    return emit(b, "STRIDED_SLICE", [x, *map(indices, (starts, ends, steps))], y.type)


@ir.rule(p.PAD("x", ir.constant("pads"), "fill"))
def _pad(b: ir.Builder, match: ir.Match) -> ir.Value:
    pads = indices(stored(match["pads"]).reshape(2, -1).T)
    return emit(b, "PADV2", [match["x"], pads, match["fill"]], match.root.output.type)


_ROWS = p.GATHER("x", ir.constant("rows"), axis=1)


@ir.rule(p.GATHER(_ROWS, ir.constant("columns"), axis=2))
def nearest_neighbours(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """`lower` has made the resize two gathers, but NPUs know only the resize."""
    x, y = match["x"], match.root.output
    if not x.rank == y.rank == 4 or x.dtype not in (INT8, INT16, FLOAT32):
        return None
    for offset in (0, 0.5):
        read = (
            (np.arange(new, dtype=FLOAT32) + offset) * (np.float32(old) / np.float32(new))
            for old, new in zip(sizes(x)[1:3], sizes(y)[1:3], strict=True)
        )
        pairs = zip(read, ("rows", "columns"), strict=True)
        if all(np.array_equal(np.floor(places), stored(match[name])) for places, name in pairs):
            return emit(
                b, "RESIZE_NEAREST_NEIGHBOR", [x, indices(sizes(y)[1:3])], y.type,
                version=3 if offset else 1, HalfPixelCenters=offset > 0,
            )  # fmt: skip
    return None


@ir.rule(p.GATHER("x", "indices"))
def _gather(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, axis = match["x"], match.root.attributes["axis"]
    operands = x, from_the_start(b, match["indices"], b.constant(x.size(axis)))
    return emit(b, "GATHER", operands, match.root.output.type, Axis=axis % x.rank)


@ir.rule(p.GATHER_ND("x", "indices", batch_dims=0))
def _gather_nd(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, places = match["x"], match["indices"]
    places = from_the_start(b, places, b.sizes(sizes(x)[: places.size(-1)]))
    return emit(b, "GATHER_ND", [x, places], match.root.output.type)


@ir.rule(p.TABLE("x", "entries"))
def _table(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    if match["x"].dtype != INT8:
        return None
    places = b.add(b.cast(match["x"], np.dtype(np.int32)), 128)
    return emit(b, "GATHER", [match["entries"], places], match.root.output.type, Axis=0)


@ir.rule(p.BROADCAST("x"))
def _broadcast(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, y = match["x"], match.root.output
    if x.shape == y.shape:
        return x
    copies = np.floor_divide(sizes(y), sizes(x, y.rank))
    if x.dtype in (INT8, INT16) and copies.prod() <= _MOST_COPIES:  # NPUs have no BROADCAST_TO
        lowest = b.constant(np.full(copies, np.iinfo(x.dtype).min, x.dtype))
        return emit(b, "MAXIMUM", [x, lowest], y.type)
    return emit(b, "BROADCAST_TO", [x, indices(sizes(y))], y.type)


@ir.rule(p.WHERE())
def _where(b: ir.Builder, match: ir.Match) -> ir.Value:
    return emit(b, "SELECT_V2", match.root.inputs, match.root.output.type)


RULES = (
    *(_reshape, _transpose, _concat, _slice, _pad),
    *(gather_in_runs(MOST_PARTS), _gather, _gather_nd, _table, _broadcast, _where),
)
