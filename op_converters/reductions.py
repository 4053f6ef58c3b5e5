"""Operators that combine the elements along some axes."""

from quantir.op_converters.axes import along_flattened
from quantir.op_converters.registry import Node, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints


def _register_reduction(op_type: str, kind: p.Reduction, older: Ints, newer: Ints) -> None:
    @converter(op_type, versions=older)
    def by_attribute(b: Builder, x: Value, /, *, axes: Ints = (), keepdims: int = 1) -> Value:
        return b.reduce(x, kind, axes or None, keepdims=bool(keepdims))

    @converter(op_type, versions=newer)
    def by_input(
        b: Builder, x: Value, axes: Value | None = None, /, *, keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:  # fmt: skip
        if noop_with_empty_axes:
            return b.reduce(x, kind, axes or (), keepdims=bool(keepdims))
        listed = axes is not None and b.sizes(axes).size(0) > 0
        return b.reduce(x, kind, axes if listed else None, keepdims=bool(keepdims))


_register_reduction("ReduceSum", p.Reduction.SUM, (1, 11), (13,))
_register_reduction("ReduceMean", p.Reduction.MEAN, (1, 11, 13), (18,))
_register_reduction("ReduceProd", p.Reduction.PROD, (1, 11, 13), (18,))
_register_reduction("ReduceMax", p.Reduction.MAX, (1, 11, 12, 13), (18, 20))
_register_reduction("ReduceMin", p.Reduction.MIN, (1, 11, 12, 13), (18, 20))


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


def _register_softmax(op_type: str, log: bool) -> None:
    @converter(op_type, versions=(1, 11, 13))
    def convert(b: Builder, x: Value, /, *, node: Node, axis: int | None = None) -> Value:
        def softmax(rows: Value, along: int) -> Value:
            return b.emit(p.SOFTMAX, rows, axis=along, log=log)

        if node.version >= 13:
            return softmax(x, -1 if axis is None else axis)
        return along_flattened(b, x, 1 if axis is None else axis, softmax)


_register_softmax("Softmax", log=False)
_register_softmax("LogSoftmax", log=True)
