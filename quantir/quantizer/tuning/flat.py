"""Finds where the function that reads a tensor is flat, as a sigmoid is. No codes need go there."""

import numpy as np

from quantir.quantizer.planning.network import Network
from quantir.runtime.ir.dtypes import FLOAT32, Array, is_float
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import element_count

_POINTS = 4096
_FLAT = 2.0**-10  # of the function's span, or of 1 if that is less


@np.errstate(all="ignore")
def useful_range(network: Network, name: str, low: float, high: float) -> tuple[float, float]:
    """The part of a range beyond which no reader would notice that the tensor was clipped."""
    value = network.tensors[name]
    if value.dtype != FLOAT32 or not low < high:
        return low, high
    points = np.linspace(low, high, _POINTS, dtype=FLOAT32)
    results = _results(network, value, points)
    first, last = _POINTS - 1, 0
    for y in results:
        y = np.ravel(y).astype(float)
        tolerance = _FLAT * min(np.ptp(y), 1) if np.isfinite(y).all() else -1
        below, above = (np.append(np.abs(x - x[0]) <= tolerance, False) for x in (y, y[::-1]))
        first = min(first, max(int(below.argmin()) - 1, 0))
        last = max(last, _POINTS - max(int(above.argmin()), 1))
    return (float(points[first]), float(points[last])) if first < last else (low, high)


def _results(network: Network, value: Value, points: Array) -> list[Array]:
    """Of the elementwise functions of `value` alone, those that something else reads."""
    uses, known = network.uses, {value: points}
    waiting = uses.readers(value)

    def is_function(op: Op) -> bool:
        numbers = (x for x in op.inputs if x not in known)
        exact = Trait.ELEMENTWISE in op.primitive.traits and op.primitive.deterministic
        if not exact or not (is_float(op.output.dtype) or op.output.dtype == bool):
            return False
        return all(x.constant is not None and element_count(x.shape) == 1 for x in numbers)

    inner = set()
    while waiting:
        if (op := waiting.pop()) not in inner and is_function(op):
            inner.add(op)
            run_ops([op], known)
            waiting += uses.readers(op.output)
    return [y for x, y in known.items() if x in uses.outputs or not inner >= {*uses.readers(x)}]
