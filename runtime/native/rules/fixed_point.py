"""The step for the rescales of an integer-only graph."""

import math
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import INT8, INT32, Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, constant, rule
from quantir.runtime.native.library import Library, empty, flattened_pair, stored
from quantir.runtime.plan.steps import Step, native_step
from quantir.runtime.primitives.quantized.scale_layouts import varying_axes

_RUN = 128  # fewer channels are repeated, to fill every vector of the kernel's loop


def rescaling(op: Op) -> Array | None:
    """The rows of kernels/fixed_point.h, for a rescale with constants along at most one axis."""
    x_zero, multiplier, shift, zero_point = (np.asarray(v.constant).ravel() for v in op.inputs[1:])
    left, right = np.maximum(31 - shift, 0) + op.attributes["left_shift"], np.maximum(shift - 31, 0)
    if (
        multiplier.dtype != INT32
        or (left > 31).any()
        or (op.output.dtype == INT32 and zero_point.any())
    ):
        return None
    twice = op.attributes["rounding"] == "double"
    rows = (x_zero, left, multiplier, (twice | (right == 0)) << 30, right, twice, zero_point)
    return np.array(np.broadcast_arrays(*rows), INT32)


@rule(p.RESCALE("x", *[constant()] * 4))
def rescale(library: Library, match: Match) -> Step | None:
    op, x = match.root, match["x"]
    axes = varying_axes(*op.inputs[1:])
    if not {x.dtype, op.output.dtype} <= {INT8, INT32} or len(axes) > 1 or x.shape is None:
        return None
    if (columns := rescaling(op)) is None:
        return None
    count = max(columns.shape[1], 1)
    parameters = stored(np.tile(columns, _RUN // math.gcd(count, _RUN) if count < _RUN else 1))
    kernel, dtype = library("rescale"), op.output.dtype
    order = tuple(sorted(range(x.rank), key=lambda axis: axis - x.rank in axes))
    inverse = tuple(np.argsort(order))

    def per_tensor(x: Array) -> Any:
        vector, filled, result = flattened_pair(x, dtype)
        return result if kernel(parameters, vector, filled) else NotImplemented

    def per_channel(x: Array) -> Any:
        result = empty((x := x.transpose(order)).shape, dtype)
        done = kernel(parameters, x.ravel(), result.ravel())
        return result.transpose(inverse) if done else NotImplemented

    return native_step("rescale", (op,), (x,), per_channel if axes else per_tensor)
