"""Max and average pooling of channels-first tensors."""

import math
from functools import reduce
from typing import Any

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT_TYPES, INT64, Array, value_range, widened
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype
from quantir.runtime.ir.tracing import traced
from quantir.runtime.ir.types import Shape, TensorType
from quantir.runtime.ir.writer import Writer
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.images.channels_last import image_primitive
from quantir.runtime.primitives.images.patches import patches
from quantir.runtime.primitives.images.window import Window, channels_first, channels_last
from quantir.runtime.primitives.indexing import GATHER_ELEMENTS
from quantir.runtime.primitives.linear import conv_result_shape
from quantir.runtime.primitives.reduction import ARG_EXTREME


def pool_shape(x: Value, window: Window) -> Shape:
    spatial = window.output_dims(x)
    return (x.dim(0), x.dim(1), *spatial)


def fold_windows(x: Array, window: Window, combine: np.ufunc, identity: float) -> Array:
    """Combine each window's elements one at a time in row-major order, which fixes the rounding."""
    window = window.within(x.shape[2:])
    result = np.full(conv_result_shape(x, x.shape[1], window), identity, x.dtype)
    for tap in window.taps(window.pad(channels_last(x), identity, x.dtype), result.shape[1:-1]):
        combine(result, tap, out=result)
    return channels_first(result)


def window_counts(window: Window, sizes: tuple[int, ...], count_pads: bool) -> Array:
    """How many elements each window averages over. An overhang never counts."""
    counts = []
    for axis, (size, extent) in enumerate(zip(sizes, window.extents(sizes), strict=True)):
        low, high = (-extent.before, size + extent.after) if count_pads else (0, size)
        starts = np.arange(extent.outputs) * window.strides[axis] - extent.before
        dilation = window.dilations[axis]
        first = np.maximum(-((starts - low) // dilation), 0)
        last = np.minimum(-((starts - high) // dilation), window.kernel[axis])
        counts.append(np.maximum(last - first, 0))
    return np.asarray(reduce(np.multiply.outer, counts))


def _max_pool(x: Array, *, window: Window) -> Array:
    wide = widened(x)
    lowest, _ = value_range(wide.dtype)
    return fold_windows(wide, window, np.maximum, lowest).astype(x.dtype, copy=False)


MAX_POOL = image_primitive(
    "max_pool",
    lambda x, *, window: TensorType(x.dtype, pool_shape(x, window)),
    _max_pool,
    export=lambda w, x, window: w.node("MaxPool", x, **window.onnx_attributes()),
    traits=Trait.KEEPS_CODES | Trait.COSTLY | Trait.WIDENS,
    meaning="The largest element in each window of a channels-first `x`. Padding counts as the"
    " lowest value of the type.",
)


def _average_pool_type(x: Value, *, window: Window, count_pads: bool) -> TensorType:
    check_dtype(x, FLOAT_TYPES, "the input")
    return TensorType(x.dtype, pool_shape(x, window))


def _average_pool(x: Array, *, window: Window, count_pads: bool) -> Array:
    sums = fold_windows(widened(x), window, np.add, 0)
    sums /= window_counts(window, x.shape[2:], count_pads).astype(sums.dtype)
    return sums.astype(x.dtype, copy=False)


def _export_average_pool(w: Writer, x: Value, *, window: Window, count_pads: bool) -> Value:
    return w.node("AveragePool", x, count_include_pad=count_pads, **window.onnx_attributes())


AVERAGE_POOL = image_primitive(
    "average_pool",
    _average_pool_type,
    _average_pool,
    export=_export_average_pool,
    traits=Trait.COSTLY | Trait.WIDENS,
    terms=lambda op: math.prod(op.attributes["window"].kernel),
    accuracy=Accuracy.SUM,
    meaning="The mean of each window of a channels-first `x`, summed in row-major order. Padding"
    " counts as zeros if `count_pads`, and an overhang never counts.",
)


def _max_pool_indices(x: Array, *, window: Window, column_major: bool) -> Array:
    sizes, largest = x.shape[2:], channels_last(_max_pool(widened(x), window=window))
    window = window.within(sizes)
    reserve(x.shape, INT64)
    positions = np.arange(x.size, dtype=INT64).reshape(x.shape)
    if column_major:  # which reorders the spatial axes only
        flipped = positions.reshape(*x.shape[:2], *sizes[::-1])
        positions = flipped.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values = window.taps(window.pad(channels_last(x), 0, largest.dtype), largest.shape[1:-1])
    places = window.taps(window.pad(channels_last(positions), -1, INT64), largest.shape[1:-1])
    result = np.full(largest.shape, -1, INT64)
    for value, place in zip(values, places, strict=True):
        np.copyto(result, place, where=(result < 0) & ((value == largest) | (value != value)))
    return channels_first(result)


def _decompose_max_pool_indices(x: Any, *, window: Window, column_major: bool) -> Any:
    positions, sizes = x.arange(math.prod(x.shape)), x.shape[2:]
    positions = positions.reshape(*x.shape[:2], *(sizes[::-1] if column_major else sizes))
    if column_major:
        positions = positions.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values, places = patches(x, window, 0), patches(positions, window, -1)
    hits = (values == x.emit(MAX_POOL, window=window)[:, :, None]) | (values != values)
    hits = (hits & (places >= 0)).astype(INT64)
    first = hits.emit(ARG_EXTREME, axis=2, largest=True, last=False, keepdims=True)
    return places.emit(GATHER_ELEMENTS, first, axis=2)[:, :, 0]


def _export_max_pool_indices(w: Writer, x: Value, *, window: Window, column_major: bool) -> Value:
    types = [TensorType(dtype, pool_shape(x, window)) for dtype in (x.dtype, INT64)]
    attributes = window.onnx_attributes()
    return w.nodes("MaxPool", x, types=types, storage_order=column_major, **attributes)[1]


MAX_POOL_INDICES = Primitive(
    "max_pool_indices",
    lambda x, *, window, column_major: TensorType(INT64, pool_shape(x, window)),
    _max_pool_indices,
    export=_export_max_pool_indices,
    decompose=traced(_decompose_max_pool_indices),
    traits=Trait.COSTLY,
    accuracy=Accuracy.EXACT,
    meaning="Where in the flattened `x` each window's first maximum is. `column_major` numbers"
    " the spatial axes in reverse.",
)
