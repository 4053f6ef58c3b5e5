"""Operators that read or write elements by index."""

from collections.abc import Callable

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from quantir.runtime.ir.graph import Value


@converter("Gather", versions=(1, 11, 13))
def gather(b: Builder, x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    return b.gather(x, indices, axis)


@converter("GatherElements", versions=(11, 13))
def gather_elements(b: Builder, x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    return b.emit(p.GATHER_ELEMENTS, x, indices, axis=axis)


@converter("GatherND", versions=(11, 12, 13, 29))
def gather_nd(b: Builder, x: Value, indices: Value, /, *, batch_dims: int = 0) -> Value:
    return b.emit(p.GATHER_ND, x, indices, batch_dims=batch_dims)


def _scatter(
    b: Builder, x: Value, updates: Value, reduction: str,
    emit: Callable[[Value, Value, p.Combine], Value],
) -> Value:  # fmt: skip
    check_choice("reduction", reduction, [*(known.value for known in p.Combine), "mean"])
    if reduction != "mean":
        return emit(x, updates, p.Combine(reduction))
    if x.dtype == BOOL:
        raise ModelError("booleans have no mean")
    wide = FLOAT64 if is_float(x.dtype) else x.dtype if x.dtype.itemsize == 8 else INT64
    sums = emit(b.cast(x, wide), b.cast(updates, wide), p.Combine.ADD)
    ones = [b.broadcast(b.like(1, sums), b.shape(value)) for value in (x, updates)]
    counts = emit(ones[0], ones[1], p.Combine.ADD)
    if not is_float(wide):  # the mean of integers rounds down
        sums = b.sub(sums, b.binary(p.MOD, sums, counts))
    return b.cast(b.div(sums, counts), x.dtype)


@converter("Scatter", versions=(9, 11))
@converter("ScatterElements", versions=(11, 13, 16, 18, 29))
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, /, *, axis: int = 0,
    reduction: str = "none",
) -> Value:  # fmt: skip
    def emit(data: Value, new: Value, combine: p.Combine) -> Value:
        return b.emit(p.SCATTER_ELEMENTS, data, indices, new, axis=axis, combine=combine)

    return _scatter(b, x, updates, reduction, emit)


@converter("ScatterND", versions=(11, 13, 16, 18, 29))
def scatter_nd(
    b: Builder, x: Value, indices: Value, updates: Value, /, *, reduction: str = "none"
) -> Value:
    def emit(data: Value, new: Value, combine: p.Combine) -> Value:
        return b.emit(p.SCATTER_ND, data, indices, new, combine=combine)

    return _scatter(b, x, updates, reduction, emit)


@converter("NonZero", versions=(9, 13))
def non_zero(b: Builder, x: Value, /) -> Value:
    return b.emit(p.NONZERO, x)
