"""Primitives that read shapes or rearrange elements. Shapes and axes are int64 operands."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from quantir.runtime.errors import NUMERIC_ERRORS, InputError, ModelError, QuantirError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INDEX_TYPES, INT64, Array, is_integer, widened
from quantir.runtime.ir.graph import MAX_TRACKED, Value
from quantir.runtime.ir.primitive import (
    Accuracy,
    Primitive,
    Trait,
    builtin,
    check_dtype,
    check_rank,
    common_dtype,
)
from quantir.runtime.ir.tracing import Traced
from quantir.runtime.ir.types import (
    Dim,
    Ints,
    Shape,
    Symbol,
    TensorType,
    broadcast_shapes,
    conflict,
    element_count,
    equal_dim,
    format_shape,
    normalize_axes,
    quotient,
    static_shape,
    unknown_shape,
    with_dim,
)
from quantir.runtime.ir.writer import Writer, as_node
from quantir.runtime.limits import reserve


def _contents(value: Value) -> Array | None:
    count = element_count(value.shape)
    if value.dtype not in INDEX_TYPES or count is None or count > MAX_TRACKED:
        return None
    if value.constant is not None:
        return value.constant.astype(object)
    return np.full(value.shape, None) if value.contents is None else value.contents


def rearranging(compute: Callable[..., Any], data: int | None = 1) -> Callable[..., Array | None]:
    """Track contents by running `compute` on the `Dim`s in the first `data` operands, or all."""

    def track(*operands: Value, **attributes: Any) -> Array | None:
        arrays = [_contents(operand) for operand in operands[:data]]
        arrays += [operand.constant for operand in operands[len(arrays) :]]
        if any(array is None or array.size > MAX_TRACKED for array in arrays):
            return None
        try:
            return np.asarray(compute(*arrays, **attributes), object)
        except (QuantirError, *NUMERIC_ERRORS):
            return None  # left for run time to report

    return track


def check_vector(value: Value, what: str) -> None:
    check_dtype(value, [INT64], what)
    check_rank(value, 1, what)


def as_shape(vector: Value, what: str = "the shape") -> Shape | None:
    """What is known of the sizes that an int64 vector holds."""
    check_vector(vector, what)
    unknown = unknown_shape(vector.dim(0))
    contents = _contents(vector)
    return unknown if contents is None else tuple(contents.tolist())


def _rank_changed(x: Value, axes: Value, sign: int) -> TensorType:
    count = axes.dim(0)
    known = x.shape is not None and isinstance(count, int)
    return TensorType(x.dtype, unknown_shape(x.rank + sign * axes.size(0)) if known else None)


SHAPE = Primitive(
    "shape",
    lambda x: TensorType(INT64, (None if x.shape is None else x.rank,)),
    lambda x: np.array(x.shape, INT64),
    track=lambda x: None if x.shape is None else np.array(x.shape, object),
    export=as_node("Shape"),
    traits=Trait.MOVES,
    meaning="The sizes of `x`, as a vector.",
)


def _copied(x: Value, axis: int, dim: Dim) -> Dim:
    """The size that `dim` gives where 0 copies the input's. A symbol may turn out to be 0."""
    if dim == 0:
        return x.dim(axis)
    if isinstance(dim, str) and (x.shape is None or (axis < x.rank and dim != x.dim(axis))):
        return Symbol(dim)
    return dim


def _reshape_type(x: Value, shape: Value, *, copy_zeros: bool) -> TensorType:
    target = as_shape(shape)
    if target is None:
        return TensorType(x.dtype, None)
    dims = [_copied(x, axis, dim) if copy_zeros else dim for axis, dim in enumerate(target)]
    if dims.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in dims):
        raise ModelError(f"{format_shape(target)} is not a valid shape")
    count, others = element_count(x.shape), [dim for dim in dims if dim != -1]
    if -1 in dims:
        factors = quotient(x.shape, others)
        dims[dims.index(-1)] = factors[0] if len(factors) == 1 else None
    if None not in (count, element_count(others)) and count != element_count(dims):
        raise ModelError(f"cannot reshape {x.type} to {format_shape(target)}")
    return TensorType(x.dtype, tuple(dims))


def _reshape(x: Array, shape: Array, *, copy_zeros: bool) -> Array:
    sizes = shape.tolist()
    if copy_zeros and 0 in sizes[: x.ndim]:
        sizes = [size or own for size, own in zip(sizes, x.shape, strict=False)] + sizes[x.ndim :]
    # numpy would take any negative size for -1.
    if min(sizes, default=0) >= -1 and not (copy_zeros and 0 in sizes[x.ndim :]):
        with suppress(ValueError):
            return x.reshape(sizes)
    raise InputError(f"cannot reshape {format_shape(x.shape)} to {shape.tolist()}")


def _export_reshape(w: Writer, x: Value, shape: Value, *, copy_zeros: bool) -> Value:
    target = as_shape(shape)
    if target is not None and None not in target and target == x.shape:
        return x
    if target is not None and (copy_zeros or 0 not in target):
        # ONNX writes 0 for a size that stays, so such a shape is a constant too.
        own = dict(enumerate(x.shape or ()))
        kept = [0 if isinstance(d, str) and d == own.get(a) else d for a, d in enumerate(target)]
        if (sizes := static_shape(kept)) is not None:
            return w.node("Reshape", x, shape if shape.constant is not None else w.sizes(sizes))
    return w.node("Reshape", x, shape, allowzero=None if copy_zeros else 1)


RESHAPE = Primitive(
    "reshape",
    _reshape_type,
    _reshape,
    track=rearranging(_reshape),
    export=_export_reshape,
    traits=Trait.REARRANGES,
    meaning="The elements of `x`, in row-major order, with the sizes `shape`. A -1 stands for"
    " what is left, and with `copy_zeros` a 0 for the size that `x` has there.",
)


def _squeeze_type(x: Value, axes: Value | None = None) -> TensorType:
    if axes is None:
        known = element_count(x.shape) is not None
        return TensorType(x.dtype, tuple(dim for dim in x.dims if dim != 1) if known else None)
    check_vector(axes, "the axes")
    if x.shape is None or (listed := axes.ints()) is None:
        return _rank_changed(x, axes, -1)
    removed = normalize_axes(listed, x.rank)
    if any(conflict(x.shape[axis], 1) for axis in removed):
        raise ModelError(f"cannot squeeze axes {list(listed)} of {x.type}")
    return TensorType(x.dtype, tuple(d for axis, d in enumerate(x.shape) if axis not in removed))


def _squeeze(x: Array, axes: Array | None = None) -> Array:
    removed = None if axes is None else normalize_axes(axes.tolist(), x.ndim)
    if any(x.shape[axis] != 1 for axis in removed or ()):
        raise InputError(f"cannot squeeze axes {removed} of {format_shape(x.shape)}")
    return x.squeeze(removed)


def _is_among(b: Builder, rank: Value, axes: Value) -> Value:
    """For each axis of a tensor of this rank, 1 if `axes` names it, and otherwise 0."""
    named = b.equal(b.unsqueeze(b.arange(rank), [1]), b.binary(builtin("mod"), axes, rank))
    return Traced(b, named).astype(INT64).sum(1).value  # type: ignore[no-any-return]


def _reshaped_like(b: Builder, x: Value, sizes: Value, result: TensorType) -> Value:
    return b.reshape(x, sizes if result.shape is None else b.reshape(sizes, [len(result.shape)]))


def _decompose_squeeze(b: Builder, x: Value, axes: Value | None = None) -> Value:
    if x.shape is not None and axes and (listed := axes.ints()) is not None:
        removed = normalize_axes(listed, x.rank)
        return b.reshape(x, [b.dim(x, axis) for axis in range(x.rank) if axis not in removed])
    sizes = b.shape(x)
    gone = _is_among(b, b.dim(sizes, 0), axes) if axes else b.cast(b.equal(sizes, 1), INT64)
    kept = b.flatten(b.emit(builtin("nonzero"), b.sub(1, gone)))
    return _reshaped_like(b, x, b.gather(sizes, kept, 0), _squeeze_type(x, axes))


SQUEEZE = Primitive(
    "squeeze",
    _squeeze_type,
    _squeeze,
    track=rearranging(_squeeze),
    export=as_node("Squeeze"),
    traits=Trait.REARRANGES | Trait.VIEW,
    decompose=_decompose_squeeze,
    axes=("axes",),
    meaning="`x` without `axes`, which have size 1, or without all such axes if they are left off.",
)


def _with_ones(shape: Iterable[Any], axes: Ints) -> list[Any]:
    dims = list(shape)
    for axis in sorted(normalize_axes(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return dims


def _unsqueeze_type(x: Value, axes: Value) -> TensorType:
    check_vector(axes, "the axes")
    if x.shape is None or (listed := axes.ints()) is None:
        return _rank_changed(x, axes, +1)
    return TensorType(x.dtype, tuple(_with_ones(x.shape, listed)))


def _unsqueeze(x: Array, axes: Array) -> Array:
    return x.reshape(_with_ones(x.shape, axes.tolist()))


def _decompose_unsqueeze(b: Builder, x: Value, axes: Value) -> Value:
    if x.shape is not None and (listed := axes.ints()) is not None:
        return b.reshape(x, _with_ones([b.dim(x, axis) for axis in range(x.rank)], listed))
    sizes = b.shape(x)
    old = b.sub(1, _is_among(b, b.add(b.dim(sizes, 0), b.dim(axes, 0)), axes))
    flags = dict.fromkeys(("product", "exclusive", "reverse"), False)
    places = b.mul(b.emit(builtin("cumulate"), old, b.like(0, old), **flags), old)
    return _reshaped_like(b, x, b.gather(b.sizes([1, sizes]), places, 0), _unsqueeze_type(x, axes))


UNSQUEEZE = Primitive(
    "unsqueeze",
    _unsqueeze_type,
    _unsqueeze,
    track=rearranging(_unsqueeze),
    export=as_node("Unsqueeze"),
    traits=Trait.REARRANGES | Trait.VIEW,
    decompose=_decompose_unsqueeze,
    axes=("axes",),
    meaning="`x` with new axes of size 1, at the positions `axes` of the result.",
)


def _transpose_type(x: Value, *, perm: Ints) -> TensorType:
    if sorted(perm) != list(range(len(perm))):
        raise ModelError(f"perm={list(perm)} is not a permutation")
    check_rank(x, len(perm), "the transposed tensor")
    return TensorType(x.dtype, tuple(x.dim(axis) for axis in perm))


def _export_transpose(w: Writer, x: Value, *, perm: Ints) -> Value:
    return x if perm == tuple(sorted(perm)) else w.node("Transpose", x, perm=perm)


# A view: this is how a channels-last array travels through a channels-first graph without copies.
TRANSPOSE = Primitive(
    "transpose",
    _transpose_type,
    lambda x, perm: x.transpose(perm),
    export=_export_transpose,
    traits=Trait.REARRANGES | Trait.VIEW,
    axes=("perm",),
    meaning="`x` with its axes reordered: axis i of the result is axis `perm[i]` of `x`.",
)


def _broadcast_type(x: Value, shape: Value) -> TensorType:
    target = as_shape(shape)
    if any(isinstance(dim, int) and dim < 0 for dim in target or ()):
        raise ModelError(f"{format_shape(target)} is not a valid shape")
    return TensorType(x.dtype, broadcast_shapes(x.shape, target))


def _broadcast(x: Array, shape: Array) -> Array:
    sizes = static_shape(broadcast_shapes(x.shape, tuple(shape.tolist()))) or ()
    reserve(sizes, x.dtype)
    return np.broadcast_to(x, sizes)


def _export_broadcast(w: Writer, x: Value, shape: Value) -> Value:
    idle = static_shape(x.shape) is not None and x.shape == shape.ints()
    return x if idle else w.node("Expand", x, shape)


BROADCAST = Primitive(
    "broadcast",
    _broadcast_type,
    _broadcast,
    export=_export_broadcast,
    traits=Trait.SELECTS,
    meaning="`x` repeated to the shape that its own and `shape` broadcast to.",
)


def _concat_type(*parts: Value, axis: int) -> TensorType:
    dtype = common_dtype(*parts)
    ranked = [part for part in parts if part.shape is not None]
    if not ranked:
        return TensorType(dtype, None)
    shape = with_dim(ranked[0].dims, axis, None)
    for part in ranked[1:]:
        check_rank(part, len(shape), "every concatenated tensor")
        pairs = zip(shape, with_dim(part.dims, axis, None), strict=True)
        shape = tuple(equal_dim(a, b, "the sizes of concatenated tensors") for a, b in pairs)
    lengths = [part.dim(axis) for part in parts]
    known = [length for length in lengths if isinstance(length, int)]
    return TensorType(dtype, with_dim(shape, axis, sum(known) if known == lengths else None))


def _concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


CONCAT = Primitive(
    "concat",
    _concat_type,
    _concat,
    track=rearranging(_concat, None),
    export=as_node("Concat"),
    traits=Trait.MOVES | Trait.ANY_ORDER,
    carries=("*parts",),
    axes=("axis",),
    meaning="The `parts`, joined along `axis`.",
)


def clamped_slice(start: int, end: int, step: int, size: int) -> slice:
    """ONNX clamps a reversed slice's start to the first element, where Python gives nothing."""
    if step == 0:
        raise ModelError("a slice's step cannot be 0")
    return slice(max(start, -size) if step < 0 else start, end, step)


def _slice_type(x: Value, starts: Value, ends: Value, axes: Value, steps: Value) -> TensorType:
    for bound in (starts, ends, axes, steps):
        check_vector(bound, "a slice's bound")
        equal_dim(bound.dim(0), axes.dim(0), "the lengths of starts, ends, axes and steps")
    if x.shape is None or (listed := axes.ints()) is None:
        return TensorType(x.dtype, x.shape and unknown_shape(x.rank))
    first, last, stride = starts.ints(), ends.ints(), steps.ints()
    dims = list(x.shape)
    for index, axis in enumerate(normalize_axes(listed, x.rank)):
        size, dims[axis] = dims[axis], None
        if first and last and stride and isinstance(size, int):
            dims[axis] = len(
                range(size)[clamped_slice(first[index], last[index], stride[index], size)]
            )
    return TensorType(x.dtype, tuple(dims))


def _slice(x: Array, starts: Array, ends: Array, axes: Array, steps: Array) -> Array:
    index: list[Any] = [slice(None)] * x.ndim
    bounds = zip(starts.tolist(), ends.tolist(), steps.tolist(), strict=True)
    for axis, (start, end, step) in zip(normalize_axes(axes.tolist(), x.ndim), bounds, strict=True):
        index[axis] = clamped_slice(start, end, step, x.shape[axis])
    return np.asarray(x[tuple(index)])


SLICE = Primitive(
    "slice",
    _slice_type,
    _slice,
    track=rearranging(_slice),
    export=as_node("Slice"),
    traits=Trait.SELECTS | Trait.VIEW | Trait.ANY_ORDER,
    axes=("axes",),
    meaning="`x[start:end:step]` along each of `axes`, as in Python, except that a backward slice"
    " that starts before the first element starts at it.",
)


class PadMode(Enum):
    CONSTANT = "constant"
    REFLECT = "reflect"
    EDGE = "edge"
    WRAP = "wrap"


def _pad_type(x: Value, pads: Value, fill: Value, *, mode: PadMode) -> TensorType:
    check_vector(pads, "the pads")
    check_rank(fill, 0, "the padding value")
    dtype = common_dtype(x, fill)
    if x.shape is None:
        return TensorType(dtype, None)
    equal_dim(pads.dim(0), 2 * x.rank, "the number of pads and twice the rank")
    if (amounts := pads.ints()) is None:
        return TensorType(dtype, unknown_shape(x.rank))
    dims: list[Dim] = []
    for axis, dim in enumerate(x.shape):
        added = amounts[axis] + amounts[axis + x.rank]
        if isinstance(dim, int) and dim + added < 0:
            raise ModelError(f"pads {list(amounts)} remove more than {x.type} has")
        dims.append(dim + added if isinstance(dim, int) else None if added else dim)
    return TensorType(dtype, tuple(dims))


def _pad(x: Array, pads: Array, fill: Array, *, mode: PadMode) -> Array:
    pairs = list(zip(pads[: x.ndim].tolist(), pads[x.ndim :].tolist(), strict=True))
    shape = [size + before + after for size, (before, after) in zip(x.shape, pairs, strict=True)]
    reserve(shape, x.dtype)
    crop = [
        slice(max(-before, 0), max(size + min(after, 0), 0))
        for size, (before, after) in zip(x.shape, pairs, strict=True)
    ]
    kept = np.asarray(x[tuple(crop)])
    if mode is not PadMode.CONSTANT and x.ndim:
        widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
        if any(not size and max(pair) for size, pair in zip(kept.shape, widths, strict=True)):
            raise InputError(f"an empty axis cannot be padded in the mode '{mode.value}'")
        padded: Array = np.pad(kept, widths, mode.value)
        if list(padded.shape) != shape:
            raise InputError(f"pads {pads.tolist()} remove more than shape {list(x.shape)} has")
        return padded
    result = np.full_like(x, fill, shape=shape)
    starts = [max(before, 0) for before, _ in pairs]
    result[tuple(slice(s, s + n) for s, n in zip(starts, kept.shape, strict=True))] = kept
    return result


def _export_pad(w: Writer, x: Value, pads: Value, fill: Value, *, mode: PadMode) -> Value:
    if pads.constant is not None and not pads.constant.any():
        return x
    return w.node("Pad", x, pads, fill, since=19 if mode is PadMode.WRAP else 0, mode=mode.value)


PAD = Primitive(
    "pad",
    _pad_type,
    _pad,
    export=_export_pad,
    traits=Trait.MOVES | Trait.ANY_ORDER,
    carries=("x", "fill"),
    axes=("pads",),
    meaning="`x` with a margin of `fill`, or of its own elements in the other modes. `pads` holds"
    " every axis's start, then every axis's end. A negative one removes elements.",
)


def _tile_type(x: Value, repeats: Value) -> TensorType:
    counts = as_shape(repeats, "the repeats")
    if counts is None or x.shape is None:
        return TensorType(x.dtype, unknown_shape(repeats.dim(0) if x.shape is None else x.rank))
    check_rank(x, len(counts), "the tiled tensor")
    if any(isinstance(count, int) and count < 0 for count in counts):
        raise ModelError(f"repeats {format_shape(counts)} cannot be negative")
    pairs = zip(x.shape, counts, strict=True)
    return TensorType(x.dtype, tuple(d if n == 1 else element_count((d, n)) for d, n in pairs))


def _tile(x: Array, repeats: Array) -> Array:
    reserve([size * count for size, count in zip(x.shape, repeats.tolist(), strict=True)], x.dtype)
    return np.tile(x, repeats.tolist())


def _decompose_tile(b: Builder, x: Value, repeats: Value) -> Value:
    for axis in range(x.rank):
        count = b.gather(repeats, axis, 0)
        copies = b.broadcast(b.unsqueeze(x, [axis]), [count, b.shape(x, axis)])
        x = b.reshape(
            copies, [b.shape(x, 0, axis), b.mul(count, b.dim(x, axis)), b.shape(x, axis + 1)]
        )
    return x


TILE = Primitive(
    "tile",
    _tile_type,
    _tile,
    export=as_node("Tile"),
    traits=Trait.SELECTS,
    decompose=_decompose_tile,
    axes=("repeats",),
    meaning="`x`, repeated `repeats[i]` times along each axis i.",
)


def _range_length(start: Array, limit: Array, delta: Array) -> int:
    if delta == 0:
        raise InputError("a range's step cannot be 0")
    if is_integer(start.dtype):
        return max(0, -((start.item() - limit.item()) // delta.item()))
    length = (float(limit) - float(start)) / float(delta)
    if not math.isfinite(length):
        raise InputError(f"the range from {start} to {limit} by {delta} has no finite length")
    return max(0, math.ceil(length))


def _range_type(start: Value, limit: Value, delta: Value) -> TensorType:
    dtype = common_dtype(start, limit, delta)
    for bound in (start, limit, delta):
        check_rank(bound, 0, "a range's bound")
    if start.constant is not None and limit.constant is not None and delta.constant is not None:
        return TensorType(dtype, (_range_length(start.constant, limit.constant, delta.constant),))
    counts_up = start.scalar() == 0 and delta.scalar() == 1 and limit.contents is not None
    return TensorType(dtype, (limit.contents.item() if counts_up else None,))  # type: ignore[union-attr]


def _range(start: Array, limit: Array, delta: Array) -> Array:
    length = _range_length(start, limit, delta)
    reserve([length], INT64)
    steps = np.arange(length).astype(widened(start).dtype)
    return np.asarray(widened(start) + steps * widened(delta), start.dtype)


RANGE = Primitive(
    "range",
    _range_type,
    _range,
    export=as_node("Range"),
    accuracy=Accuracy.FUNCTION,
    meaning="`start + i * delta` for i = 0, 1, ..., up to but not including `limit`.",
)
