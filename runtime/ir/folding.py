"""Evaluating an operation whose operands are all constants."""

import math

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.errors import NUMERIC_ERRORS, QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.types import Shape, static_shape
from quantir.runtime.limits import active_limits

SMALL_WORK = 1 << 18
"""So many elements cost about as much as importing a node does."""

VIEWS = (p.SQUEEZE, p.UNSQUEEZE, p.TRANSPOSE, p.SLICE)
"""These allocate nothing."""

_READ_IN_PART = (p.SHAPE, p.GATHER, p.GATHER_ELEMENTS, p.GATHER_ND)
_UNBOUNDED = (p.ATTENTION, p.CACHED_ATTENTION, p.DET, p.EINSUM, p.GRID_SAMPLE, p.ROI_ALIGN)


def result_bytes(op: Op) -> float:
    """The size of the results. Infinite unless their types tell."""
    return sum(_count(value.shape) * value.dtype.itemsize for value in op.outputs)


def work(op: Op) -> float:
    """About how many elements the operation touches. Infinite unless its sizes bound that."""
    if op.primitive in VIEWS:
        return 0
    how = op.attributes.get("how") if op.primitive is p.RESIZE else None
    if op.primitive in _UNBOUNDED or "window" in op.attributes or (how and how.antialias):
        return math.inf
    read = op.inputs[op.primitive in _READ_IN_PART :]
    terms = op.inputs[0].dim(-1) if op.primitive in (p.MATMUL, p.MATMUL_INTEGER) else 1
    written = sum(_count((*(value.shape or ()), terms)) for value in op.outputs)
    return written + sum(_count(value.shape) for value in read)


def _count(shape: Shape | None) -> float:
    """An empty axis counts as one, since a loop over the others may still run."""
    sizes = static_shape(shape)
    return math.inf if sizes is None else math.prod(size or 1 for size in sizes)


def is_constant(op: Op) -> bool:
    """Whether the results are the same in every run."""
    for value in op.inputs:
        if value.constant is None:
            return False
    return op.primitive.deterministic and not op.subgraphs()


def evaluate(op: Op, max_bytes: float, max_work: float = math.inf) -> tuple[Array, ...] | None:
    """The results, or None if they are not constant, cost too much, or cannot be computed.

    A failure is left for run time to report: the operation may be in a branch that is never taken.
    """
    if not is_constant(op) or math.isinf(size := result_bytes(op)) or work(op) > max_work:
        return None
    if op.primitive not in VIEWS and size > min(max_bytes, active_limits().tensor_bytes):
        return None
    try:
        with np.errstate(all="ignore"):
            results = op.primitive.compute(*(v.constant for v in op.inputs), **op.attributes)
        arrays = tuple(map(np.asarray, results if isinstance(results, tuple) else (results,)))
        op.primitive.check_results([value.type for value in op.outputs], arrays)
    except (QuantirError, *NUMERIC_ERRORS):
        return None
    return arrays
