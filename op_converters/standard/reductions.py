"""Operators that combine the elements along some axes."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quantir.op_converters.registry import Results, converter
from quantir.op_converters.shared.axes import axes_or
from quantir.op_converters.shared.precision import widen
from quantir.op_converters.shared.statistics import lp_norm
from quantir.op_converters.standard.shapes import distinct_axes
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder, Sizes
from quantir.runtime.ir.dtypes import INT64, is_integer
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints

_Reducer: TypeAlias = Callable[[Builder, Value, Sizes | None, bool], Value]
"""Takes the tensor, the axes (None for all of them) and whether to keep them."""


def _plain(kind: p.Reduction) -> _Reducer:
    return lambda b, x, axes, keep: b.reduce(x, kind, axes, keepdims=keep)


_sum = _plain(p.Reduction.SUM)


def _norm(order: int) -> _Reducer:
    return lambda b, x, axes, keep: lp_norm(b, x, order, lambda v: _sum(b, v, axes, keep))


def _sum_of_squares(b: Builder, x: Value, axes: Sizes | None, keep: bool) -> Value:
    wide = x if is_integer(x.dtype) else widen(b, x)
    return b.cast(_sum(b, b.mul(wide, wide), axes, keep), x.dtype)


def _log_sum(b: Builder, x: Value, axes: Sizes | None, keep: bool) -> Value:
    return b.cast(b.emit(p.LOG, _sum(b, widen(b, x), axes, keep)), x.dtype)


def _log_sum_exp(b: Builder, x: Value, axes: Sizes | None, keep: bool) -> Value:
    """The largest element is taken out first, so that no exponential overflows."""
    wide = widen(b, x)
    largest = b.reduce(wide, p.Reduction.MAX, axes, keepdims=True)
    shift = b.where(b.less(b.emit(p.ABS, largest), np.inf), largest, 0)
    y = _log_sum(b, b.emit(p.EXP, b.sub(wide, shift)), axes, keep)
    return b.cast(b.add(y, _sum(b, shift, axes, keep)), x.dtype)


def _register_reduction(op_type: str, reducer: _Reducer, older: Ints, newer: Ints) -> None:
    @converter(op_type, versions=older)
    def by_attribute(b: Builder, x: Value, /, *, axes: Ints = (), keepdims: int = 1) -> Value:
        return reducer(b, x, distinct_axes(b, x, axes) if axes else None, bool(keepdims))

    @converter(op_type, versions=newer)
    def by_input(
        b: Builder, x: Value, axes: Value | None = None, /, *, keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:  # fmt: skip
        axes = axes and distinct_axes(b, x, axes, bool(keepdims))
        if noop_with_empty_axes:
            return reducer(b, x, axes or (), bool(keepdims))
        listed = axes and axes_or(b, axes, lambda: b.arange(b.dim(b.shape(x), 0)))
        return reducer(b, x, listed, bool(keepdims))


_register_reduction("ReduceSum", _sum, (1, 11), (13,))
_register_reduction("ReduceMean", _plain(p.Reduction.MEAN), (1, 11, 13), (18,))
_register_reduction("ReduceProd", _plain(p.Reduction.PROD), (1, 11, 13), (18,))
_register_reduction("ReduceMax", _plain(p.Reduction.MAX), (1, 11, 12, 13), (18, 20))
_register_reduction("ReduceMin", _plain(p.Reduction.MIN), (1, 11, 12, 13), (18, 20))
_register_reduction("ReduceL1", _norm(1), (1, 11, 13), (18,))
_register_reduction("ReduceL2", _norm(2), (1, 11, 13), (18,))
_register_reduction("ReduceSumSquare", _sum_of_squares, (1, 11, 13), (18,))
_register_reduction("ReduceLogSum", _log_sum, (1, 11, 13), (18, 28))
_register_reduction("ReduceLogSumExp", _log_sum_exp, (1, 11, 13), (18, 28))


def _register_arg_extreme(op_type: str, largest: bool) -> None:
    @converter(op_type, versions=(1, 11, 12, 13))
    def convert(
        b: Builder, x: Value, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Value:
        last, keep = bool(select_last_index), bool(keepdims)
        return b.emit(p.ARG_EXTREME, x, axis=axis, largest=largest, last=last, keepdims=keep)


_register_arg_extreme("ArgMax", largest=True)
_register_arg_extreme("ArgMin", largest=False)


@converter("TopK", versions=(1,))
def top_k_by_attribute(b: Builder, x: Value, /, *, k: int, axis: int = -1) -> Results:
    return b.emit_many(p.TOP_K, x, b.constant(k, INT64), axis=axis, largest=True)


@converter("TopK", versions=(10, 11, 24))
def top_k(
    b: Builder, x: Value, k: Value, /, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Results:
    # With sorted=0 any order is right, the sorted one included.
    return b.emit_many(p.TOP_K, x, b.scalar(k, "K"), axis=axis, largest=bool(largest))


def _register_cumulation(op_type: str, versions: Ints, product: bool) -> None:
    @converter(op_type, versions=versions)
    def convert(
        b: Builder, x: Value, axis: Value, /, *, exclusive: int = 0, reverse: int = 0
    ) -> Value:
        along = b.cast(b.scalar(axis, "axis"), INT64)
        return b.emit(
            p.CUMULATE, x, along, product=product, exclusive=bool(exclusive), reverse=bool(reverse)
        )


_register_cumulation("CumSum", (11, 14), product=False)
_register_cumulation("CumProd", (26,), product=True)
