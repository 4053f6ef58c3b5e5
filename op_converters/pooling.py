"""Float pooling."""

from quantir.op_converters.registry import converter
from quantir.op_converters.windows import spatial_axes, window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints


@converter("MaxPool", versions=(1, 8, 10, 11, 12, 22))
def max_pool(
    b: Builder, x: Value, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints | None = None, pads: Ints | None = None, storage_order: int = 0,
    strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return b.emit(p.MAX_POOL, x, window=window)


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
    return b.reduce(x, p.Reduction.MEAN, spatial_axes(x), keepdims=True)


@converter("GlobalMaxPool", versions=(1, 22))
def global_max_pool(b: Builder, x: Value, /) -> Value:
    return b.reduce(x, p.Reduction.MAX, spatial_axes(x), keepdims=True)
