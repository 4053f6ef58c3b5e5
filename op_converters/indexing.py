"""Operators that read or write elements by index."""

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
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


def _combine(reduction: str) -> p.Combine:
    check_choice("reduction", reduction, [known.value for known in p.Combine])
    return p.Combine(reduction)


@converter("Scatter", versions=(9, 11))
@converter("ScatterElements", versions=(11, 13, 16, 18, 29))
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, /, *, axis: int = 0,
    reduction: str = "none",
) -> Value:  # fmt: skip
    return b.emit(p.SCATTER_ELEMENTS, x, indices, updates, axis=axis, combine=_combine(reduction))


@converter("ScatterND", versions=(11, 13, 16, 18, 29))
def scatter_nd(
    b: Builder, x: Value, indices: Value, updates: Value, /, *, reduction: str = "none"
) -> Value:
    return b.emit(p.SCATTER_ND, x, indices, updates, combine=_combine(reduction))


@converter("NonZero", versions=(9, 13))
def non_zero(b: Builder, x: Value, /) -> Value:
    return b.emit(p.NONZERO, x)
