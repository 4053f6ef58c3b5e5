"""Plainer forms of the operations that only move elements. No result changes."""

import math

import numpy as np

from quantir import InputError, ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import require, sizes, stored


def at_most_parts(most: int) -> ir.Rule[ir.Value]:
    """Joins the parts of a longer concatenation in runs, and leaves the empty ones out."""
    if most < 2:
        raise InputError(f"a concatenation needs 2 parts, not {most}")

    @ir.rule(p.CONCAT())
    def join_runs(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        op, axis = match.root, match.root.attributes["axis"]
        parts = [part for part in op.inputs if part.dim(axis) != 0]
        if not parts or 1 < len(parts) == len(op.inputs) <= most:
            return None
        while len(parts) > 1:
            parts = [b.concat(parts[n : n + most], axis) for n in range(0, len(parts), most)]
        return parts[0]

    return join_runs


@ir.rule(p.PAD("x", "pads", "fill"))
def constant_pads(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A negative pad becomes a slice, and a margin of the tensor's own elements a gather."""
    x, mode = match["x"], match.root.attributes["mode"]
    pads = stored(match["pads"], "the padding").reshape(2, -1)
    if mode is not p.PadMode.CONSTANT:
        for axis in np.flatnonzero(pads.any(0)).tolist():
            places, margins = b.arange(b.dim(x, axis)), b.constant(pads[:, axis])
            x = b.gather(x, b.emit(p.PAD, places, margins, b.constant(0), mode=mode), axis)
        return x
    if (pads >= 0).all():
        return None
    x = b.emit(p.PAD, x, b.constant(pads.clip(0).ravel()), match["fill"], mode=mode)
    for axis in np.flatnonzero((pads < 0).any(0)).tolist():
        start = max(-int(pads[0, axis]), 0)
        x = b.slice(x, axis, start, start + sizes(match.root.output)[axis])
    return x


def from_the_start(b: ir.Builder, indices: ir.Value, lengths: ir.Value) -> ir.Value:
    """The same places, without the negative indices that count from the end."""
    if indices.constant is None:
        before = b.cast(b.less(indices, 0), indices.dtype)
        return b.add(indices, b.mul(before, b.cast(lengths, indices.dtype)))
    places, ends = indices.constant, stored(lengths)
    require(((-ends <= places) & (places < ends)).all(), "an index is too large")
    return b.constant(places % ends, np.int32)


@ir.rule(p.GATHER_ND("x", "indices"))
def gather_nd_as_gather(b: ir.Builder, match: ir.Match) -> ir.Value:
    """The axes that are indexed become one, and the batch's with them."""
    x, indices, first = match["x"], match["indices"], match.root.attributes["batch_dims"]
    shape, (*outer, depth) = sizes(x), sizes(indices)
    lengths = shape[first : first + depth]
    places = from_the_start(b, indices, b.sizes(lengths))
    strides = b.constant([math.prod(lengths[n + 1 :]) for n in range(depth)], places.dtype)
    rows = b.reduce(b.mul(places, strides), p.Reduction.SUM, [-1])
    starts = np.arange(math.prod(shape[:first])) * math.prod(lengths)
    starts = starts.reshape([*outer[:first], *[1] * len(outer[first:])])
    table = b.reshape(x, [-1, *shape[first + depth :]])
    return b.gather(table, b.add(rows, b.constant(starts, rows.dtype)), 0)


def gather_in_runs(most: int) -> ir.Rule[ir.Value]:
    """A few runs of neighbours are slices, which every NPU has."""

    @ir.rule(p.GATHER("x", ir.constant("indices")))
    def as_slices(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        x, axis = match["x"], match.root.attributes["axis"]
        places = stored(from_the_start(b, match["indices"], b.constant(x.size(axis)))).ravel()
        breaks = np.flatnonzero(np.diff(places) != 1) + 1
        if len(breaks) >= most:
            return None
        parts = [
            b.slice(x, axis, int(run[0]), int(run[-1]) + 1) for run in np.split(places, breaks)
        ]
        return b.reshape(b.concat(parts, axis), sizes(match.root.output))

    return as_slices
