"""ONNX Runtime's pooling of 8-bit codes."""

from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.shared.quant_params import per_tensor
from quantir.op_converters.shared.windows import spatial_axes, window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints


@converter("QLinearAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_average_pool(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None = None, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET",
    ceil_mode: int = 0, channels_last: int = 0, count_include_pad: int = 0,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    image = b.move_axis(x, -1, 1) if channels_last else x
    source = per_tensor(b, x_scale, x_zero_point, x.dtype)
    target = per_tensor(b, y_scale, y_zero_point, x.dtype)
    window = window_of(kernel_shape, strides, None, pads, auto_pad, ceil_mode)
    options = {"window": window, "count_pads": bool(count_include_pad)}
    y = b.emit(p.QUANTIZED_AVERAGE_POOL, image, *source, *target, **options)
    return b.move_axis(y, 1, -1) if channels_last else y


@converter("QLinearGlobalAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_global_average_pool(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None, /, *, channels_last: int = 0,
) -> Value:  # fmt: skip
    source = per_tensor(b, x_scale, x_zero_point, x.dtype)
    target = per_tensor(b, y_scale, y_zero_point, x.dtype)
    axes = tuple(axis - bool(channels_last) for axis in spatial_axes(x))
    return b.emit(p.QUANTIZED_MEAN, x, *source, *target, axes=axes)


@converter("NhwcMaxPool", versions=(1,), domain=MICROSOFT)
def nhwc_max_pool(
    b: Builder, x: Value, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return b.move_axis(b.emit(p.MAX_POOL, b.move_axis(x, -1, 1), window=window), 1, -1)
