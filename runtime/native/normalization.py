"""Finds normalizations, whole or as exporters spell them out, and measures their moments."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import Ints, normalize_axes
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.library import Kernel, memory_order


@dataclass(frozen=True)
class Normalization:
    """`(x - mean) / deviation`, or `x / deviation` without `center`."""

    ops: tuple[Op, ...]
    x: Value
    axes: Ints
    epsilon: Array
    center: bool

    def moments(self, kernel: Kernel, x: Array) -> tuple[Array, ...] | None:
        """The mean if it is used and the deviation, both shaped to broadcast against `x`."""
        axes, inverse = self.axes, None
        if not x.flags.c_contiguous:
            order, inverse = memory_order(x.strides)
            x, axes = np.ascontiguousarray(x.transpose(order)), tuple(inverse[a] for a in axes)
        if (shapes := _as_three_axes(x.shape, axes)) is None:
            return None
        grouped, kept = shapes
        mean = np.empty(kept, FLOAT32) if self.center else None
        deviation = np.empty(kept, FLOAT32)
        if not kernel(x.reshape(grouped), self.epsilon, mean, deviation):
            return None
        found = (deviation,) if mean is None else (mean, deviation)
        return found if inverse is None else tuple(array.transpose(inverse) for array in found)


@lru_cache(maxsize=1024)
def _as_three_axes(shape: Ints, axes: Ints) -> tuple[Ints, Ints] | None:
    """(outer, reduced, inner) sizes and the shape with ones for `axes`, if those are adjacent."""
    axes = normalize_axes(axes, len(shape))
    first, end = min(axes), max(axes) + 1
    if any(shape[axis] != 1 for axis in range(first, end) if axis not in axes):
        return None
    grouped = tuple(map(math.prod, (shape[:first], shape[first:end], shape[end:])))
    return grouped, (*shape[:first], *(1,) * (end - first), *shape[end:])


def find_normalization(op: Op, uses: Uses) -> Normalization | None:
    if op.primitive not in (p.NORMALIZE, p.DIV, p.MUL) or op.output.dtype != FLOAT32:
        return None
    if op.primitive is p.NORMALIZE:
        axes, epsilon, center = (op.attributes[key] for key in ("axes", "epsilon", "center"))
        whole = Normalization((op,), op.inputs[0], axes, np.array(epsilon, FLOAT32), center)
        return whole if axes else None
    if op.primitive is p.DIV:
        return _spelled_out(op.inputs[0], op.inputs[1], (op,), uses)
    for x, factor in (op.inputs, op.inputs[::-1]):
        if (reciprocal := uses.made_by(factor, p.DIV)) and _number(reciprocal.inputs[0]) == 1:
            return _spelled_out(x, reciprocal.inputs[1], (reciprocal, op), uses)
    return None


def _number(value: Value) -> float | None:
    return value.scalar() if value.shape in ((), (1,)) else None


def _mean(value: Value, uses: Uses) -> tuple[Op, Ints] | None:
    op = uses.made_by(value, p.REDUCE)
    if op is None or op.attributes != {"kind": p.Reduction.MEAN, "keepdims": True}:
        return None
    axes = op.inputs[1].ints() if len(op.inputs) > 1 else None
    return (op, axes) if axes else None


def _spelled_out(
    x: Value, divisor: Value, last: tuple[Op, ...], uses: Uses
) -> Normalization | None:
    """Matches a divisor of `sqrt(mean(x * x) + epsilon)`, where x may have been centered."""
    root = uses.made_by(divisor, p.SQRT)
    total = root and uses.made_by(root.inputs[0], p.ADD)
    if root is None or total is None or (epsilon := _number(total.inputs[1])) is None:
        return None
    if (variance := _mean(total.inputs[0], uses)) is None:
        return None
    averaging, axes = variance
    square = uses.made_by(averaging.inputs[0], p.MUL)
    if square is None or square.inputs != (x, x):
        return None
    ops = (square, averaging, total, root, *last)
    distance = uses.made_by(x, p.SUB)
    mean = distance and _mean(distance.inputs[1], uses)
    if distance and mean and mean[1] == axes and mean[0].inputs[0] is distance.inputs[0]:
        ops, x = (mean[0], distance, *ops), distance.inputs[0]
        return Normalization(ops, x, axes, np.array(epsilon, FLOAT32), True)
    return Normalization(ops, x, axes, np.array(epsilon, FLOAT32), False)
