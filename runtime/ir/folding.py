"""Evaluating an operation whose operands are all constants."""

import numpy as np

from quantir.runtime.errors import DATA_ERRORS, QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.types import element_count
from quantir.runtime.limits import active_limits


def result_bytes(op: Op) -> int | None:
    """The size of the results, if their types tell."""
    total = 0
    for value in op.outputs:
        count = element_count(value.shape)
        if count is None:
            return None
        total += count * value.dtype.itemsize
    return total


def evaluate(op: Op, max_bytes: int) -> tuple[Array, ...] | None:
    """The results, or None if they are not constant, are too large, or cannot be computed.

    A failure is left for run time to report: the operation may be in a branch that is never taken.
    """
    for value in op.inputs:
        if value.constant is None:
            return None
    size = result_bytes(op)
    if size is None or size > min(max_bytes, active_limits().tensor_bytes):
        return None
    if op.subgraphs() or not op.primitive.deterministic:
        return None
    try:
        with np.errstate(all="ignore"):
            results = op.primitive.compute(*(v.constant for v in op.inputs), **op.attributes)
    except (QuantirError, *DATA_ERRORS):
        return None
    return tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))
