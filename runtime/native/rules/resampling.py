"""Steps that resize an image, or add its columns up as a transposed convolution does."""

import math

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT32, Array
from quantir.runtime.ir.patterns import Match, NoMatchError, rule
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.interface import Opcode
from quantir.runtime.native.library import Library
from quantir.runtime.native.programs import Chain, Program
from quantir.runtime.native.rules.rowwise import in_float32
from quantir.runtime.native.views import UnsuitedError, View
from quantir.runtime.plan.steps import Step
from quantir.runtime.primitives.images.resizing import axis_taps

_MOST_TAPS = 64  # of a col2im, each of which is a call


def take(calls: Calls, x: View, axis: int, indices: Array, weights: Array | None = None) -> View:
    """With `weights`, which like the indices are [taps, outputs], the sum over the taps."""
    order, indices = x.order, np.array(indices, INT32, order="C", ndmin=2)
    shape = list(x.shape)
    shape[axis] = indices.shape[1]
    y = calls.empty(tuple(shape), x.dtype, order)

    def in_three_axes(tensor: View) -> View:
        tensor, at = calls.contiguous(tensor.transpose(order)), order.index(axis)
        outer, inner = math.prod(tensor.shape[:at]), math.prod(tensor.shape[at + 1 :])
        return calls.reshape(tensor, (outer, tensor.shape[at], inner))

    calls("resample", in_three_axes(x), indices, weights, in_three_axes(y))
    return y


@rule(p.RESIZE("x", "target"))
def resize(library: Library, match: Match) -> Step:
    op = match.root
    if (how := op.attributes["how"]).crops or not (how.selects or op.output.dtype == FLOAT32):
        raise NoMatchError("the native resize does not crop, and interpolates only float32")

    def describe(calls: Calls, x: View, target: Array) -> View:
        if not 0 < x.size < 2**31:
            raise UnsuitedError
        for axis, indices, weights in axis_taps(x.shape, target, **op.attributes):
            x = take(
                calls, x, axis, indices, None if weights is None else weights.astype(FLOAT32, "C")
            )
        return x

    return native_step(library, "resize", match.ops, op.inputs, describe, contents=(1,))


@rule(in_float32(p.COL2IM()))
def col2im(library: Library, match: Match) -> Step | None:
    window, program = match.root.attributes["window"], Program()
    total = program.emit(Opcode.ADD, program.input(FLOAT32), program.input(FLOAT32))
    add, taps = Chain(program, total, FLOAT32).code, math.prod(window.kernel)

    def describe(calls: Calls, columns: View, image_shape: Array) -> View:
        sizes, (batch, rows, _) = image_shape.tolist(), columns.shape
        extents, channels = window.extents(sizes), rows // taps
        blocks = [extent.outputs for extent in extents]
        if min(sizes) < 1 or min(blocks) < 1:
            raise UnsuitedError
        parts = calls.reshape(columns, (batch, channels, taps, *blocks))
        padded = [size + e.before + e.after for size, e in zip(sizes, extents, strict=True)]
        image = calls.empty((batch, *padded, channels), FLOAT32).move_axis(-1, 1)
        calls("copy", np.zeros((), FLOAT32), image)
        for tap, position in enumerate(np.ndindex(*window.kernel)):
            met = image
            for axis, k in enumerate(position):
                start, stride = k * window.dilations[axis], window.strides[axis]
                met = met.cut(2 + axis, slice(start, start + blocks[axis] * stride, stride))
            part = calls.reshape(parts.cut(2, slice(tap, tap + 1)), met.shape)
            calls("elementwise", add, met, met, part)
        for axis, extent in enumerate(extents):
            image = image.cut(2 + axis, slice(extent.before, extent.before + sizes[axis]))
        return image

    step = native_step(library, "col2im", match.ops, match.root.inputs, describe, contents=(1,))
    return step if taps <= _MOST_TAPS else None
