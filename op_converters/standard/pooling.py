"""Float pooling."""

import math
from dataclasses import replace

from quantir.op_converters.registry import Node, Results, converter
from quantir.op_converters.shared.checks import checked
from quantir.op_converters.shared.statistics import lp_norm
from quantir.op_converters.shared.windows import spatial_axes, window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints
from quantir.runtime.primitives import Reduction


@converter("MaxPool", versions=(1, 8, 10, 11, 12, 22))
def max_pool(
    b: Builder, x: Value, /, *, node: Node, kernel_shape: Ints, auto_pad: str = "NOTSET",
    ceil_mode: int = 0, dilations: Ints | None = None, pads: Ints | None = None,
    storage_order: int = 0, strides: Ints | None = None,
) -> Results:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = b.emit(p.MAX_POOL, x, window=window)
    if not node.wants(1):
        return [y]
    return [y, b.emit(p.MAX_POOL_INDICES, x, window=window, column_major=bool(storage_order))]


@converter("AveragePool", versions=(7, 10, 11, 19, 22))
def average_pool(
    b: Builder, x: Value, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Ints | None = None, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return b.emit(p.AVERAGE_POOL, x, window=window, count_pads=bool(count_include_pad))


@converter("GlobalAveragePool", versions=(1, 22))
def global_average_pool(b: Builder, x: Value, /) -> Value:
    return b.reduce(x, Reduction.MEAN, spatial_axes(x), keepdims=True)


@converter("GlobalMaxPool", versions=(1, 22))
def global_max_pool(b: Builder, x: Value, /) -> Value:
    return b.reduce(x, Reduction.MAX, spatial_axes(x), keepdims=True)


@converter("GlobalLpPool", versions=(2, 22))
def global_lp_pool(b: Builder, x: Value, /, *, p: int = 2) -> Value:
    return lp_norm(b, x, p, lambda v: b.reduce(v, Reduction.SUM, spatial_axes(x), keepdims=True))


def _means_of_whole_windows(b: Builder, x: Value, window: p.Window) -> Value:
    """Zeros stand for all that lies outside, even past the padding, where `ceil_mode` reaches."""
    rank = window.rank
    overhangs = window.ceil_mode and window.auto_pad is p.AutoPad.NOTSET
    ends = (window.pads[rank + a] + overhangs * (window.strides[a] - 1) for a in range(rank))
    padded = replace(window, pads=(*window.pads[:rank], *ends), ceil_mode=False)
    y = b.emit(p.AVERAGE_POOL, x, window=padded, count_pads=True)
    for axis, stride in enumerate(window.strides if overhangs else ()):
        reach = b.add(b.dim(x, 2 + axis), window.pads[axis] + stride - 1)
        y = b.slice(y, 2 + axis, 0, b.div(reach, stride))  # no window starts in the end's padding
    return y


@converter("LpPool", versions=(2, 11, 18, 22))
def lp_pool(
    b: Builder, x: Value, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints | None = None, p: int = 2, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    count = math.prod(window.kernel)
    return lp_norm(b, x, p, lambda v: b.mul(_means_of_whole_windows(b, v, window), count))


@converter("MaxUnpool", versions=(9, 11, 22))
def max_unpool(
    b: Builder, x: Value, indices: Value, output_shape: Value | None = None, /, *,
    kernel_shape: Ints, pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, None, pads, "NOTSET")
    rank = window.rank
    margins = [window.kernel[a] - window.pads[a] - window.pads[rank + a] for a in range(rank)]
    starts = b.mul(b.sub(b.shape(x, 2), 1), b.sizes(window.strides))
    shape = output_shape or b.sizes([b.shape(x, 0, 2), b.add(starts, b.sizes(margins))])
    zeros = b.broadcast(b.like(0, x), b.reduce(shape, Reduction.PROD))
    places = checked(b, b.flatten(indices), b.less(-1, indices), "an index is negative")
    flat = b.emit(p.SCATTER_ELEMENTS, zeros, places, b.flatten(x), axis=0, combine=p.Combine.NONE)
    return b.reshape(flat, shape)
