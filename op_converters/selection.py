"""Operators that keep, mark or move some elements according to their position or value."""

from quantir.op_converters.checks import checked, within
from quantir.op_converters.recurrence import checked_lengths, reverse_sequences
from quantir.op_converters.registry import Node, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank
from quantir.runtime.ir.types import normalize_axis


def _diagonals(b: Builder, x: Value) -> Value:
    """For each position of a matrix, how far above the main diagonal it lies."""
    return b.sub(b.arange(b.dim(x, -1)), b.unsqueeze(b.arange(b.dim(x, -2)), [1]))


@converter("Trilu", versions=(14,))
def trilu(b: Builder, x: Value, k: Value | None = None, /, *, upper: int = 1) -> Value:
    pair = (b.scalar(k, "k") if k else 0, _diagonals(b, x))
    return b.where(b.binary(p.LESS_EQUAL, *(pair if upper else pair[::-1])), x, 0)


@converter("EyeLike", versions=(9, 22))
def eye_like(b: Builder, x: Value, /, *, dtype: int | None = None, k: int = 0) -> Value:
    check_rank(x, 2, "the input")
    return b.cast(
        b.equal(_diagonals(b, x), k), x.dtype if dtype is None else dtypes.from_onnx(dtype)
    )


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
