"""Operators that read, write or find elements by index."""

from collections.abc import Callable

from quantir.op_converters.registry import Node, Results, converter
from quantir.op_converters.shared.checks import checked, within
from quantir.op_converters.shared.time_steps import checked_lengths, reverse_sequences
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, FLOAT64, INT64, is_float
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank
from quantir.runtime.ir.types import normalize_axis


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


@converter("OneHot", versions=(9, 11, 28))
def one_hot(
    b: Builder, indices: Value, depth: Value, values: Value, /, *, node: Node, axis: int = -1
) -> Value:
    count = b.cast(b.scalar(depth, "depth"), INT64)
    hot = b.unsqueeze(b.cast(indices, INT64), [axis])
    if node.version >= 11:  # before, a negative index was simply out of range
        hot = b.where(b.less(hot, 0), b.add(hot, count), hot)
    later = 0 if axis == -1 else hot.rank - 1 - normalize_axis(axis, hot.rank)
    classes = b.unsqueeze(b.arange(count), range(1, later + 1))
    off, on = (b.gather(b.reshape(values, [2]), index, 0) for index in (0, 1))
    return b.where(b.equal(hot, classes), on, off)


@converter("Compress", versions=(9, 11, 28))
def compress(b: Builder, x: Value, condition: Value, /, *, axis: int | None = None) -> Value:
    check_dtype(condition, [BOOL], "the condition")
    check_rank(condition, 1, "the condition")
    chosen = b.squeeze(b.emit(p.NONZERO, condition), [0])
    return b.gather(b.flatten(x), chosen, 0) if axis is None else b.gather(x, chosen, axis)


@converter("Unique", versions=(11, 28))
def unique(b: Builder, x: Value, /, *, axis: int | None = None, sorted: int = 1) -> Results:
    data = b.flatten(x) if axis is None else x
    return b.emit_many(p.UNIQUE, data, axis=axis or 0, sorted=bool(sorted))


@converter("ReverseSequence", versions=(10, 28))
def reverse_sequence(
    b: Builder, x: Value, lengths: Value, /, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError(f"batch_axis={batch_axis} and time_axis={time_axis} must be 0 and 1")
    steps = b.move_axis(x, time_axis, 0)
    y = reverse_sequences(b, steps, checked_lengths(b, lengths, steps))
    return b.move_axis(y, 0, time_axis)


@converter("TensorScatter", versions=(24,))
def tensor_scatter(
    b: Builder, cache: Value, update: Value, write_indices: Value | None = None, /, *,
    axis: int = -2, mode: str = "linear",
) -> Value:  # fmt: skip
    check_choice("mode", mode, ("linear", "circular"))
    axis, rank = normalize_axis(axis, cache.rank), cache.rank
    if axis == 0:
        raise ModelError("axis 0 holds the batch, not a sequence")
    rows = b.unsqueeze(b.arange(b.dim(update, axis)), range(1, rank - axis))
    if write_indices is not None:
        rows = b.add(rows, b.reshape(write_indices, [b.dim(cache, 0), *[1] * (rank - 1)]))
    size = b.dim(cache, axis)
    if mode == "circular":
        rows = b.binary(p.MOD, rows, size)
    rows = checked(b, rows, within(b, rows, 0, b.sub(size, 1)), "the update lies outside the cache")
    shape = [b.shape(cache, 0, axis), b.dim(update, axis), b.shape(cache, axis + 1)]
    positions = b.broadcast(rows, shape)
    return b.emit(p.SCATTER_ELEMENTS, cache, positions, update, axis=axis, combine=p.Combine.NONE)
