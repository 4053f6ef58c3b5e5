"""ONNX Runtime's operators that combine 8-bit codes over windows or whole axes."""

from quantir.op_converters.axes import along_flattened
from quantir.op_converters.parameters import per_tensor
from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.windows import spatial_axes, window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import EIGHT_BIT, INT8, INT32, UINT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import Ints


@converter("QLinearAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_average_pool(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None = None, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET",
    ceil_mode: int = 0, channels_last: int = 0, count_include_pad: int = 0,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    y = b.emit(
        p.QUANTIZED_AVERAGE_POOL,
        b.move_axis(x, -1, 1) if channels_last else x,
        *per_tensor(b, x_scale, x_zero_point, x.dtype),
        *per_tensor(b, y_scale, y_zero_point, x.dtype),
        window=window_of(kernel_shape, strides, None, pads, auto_pad, ceil_mode),
        count_pads=bool(count_include_pad),
    )
    return b.move_axis(y, 1, -1) if channels_last else y


@converter("QLinearGlobalAveragePool", versions=(1,), domain=MICROSOFT)
def qlinear_global_average_pool(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None, /, *, channels_last: int = 0,
) -> Value:  # fmt: skip
    return b.emit(
        p.QUANTIZED_MEAN,
        x,
        *per_tensor(b, x_scale, x_zero_point, x.dtype),
        *per_tensor(b, y_scale, y_zero_point, x.dtype),
        axes=tuple(axis - bool(channels_last) for axis in spatial_axes(x)),
    )


@converter("NhwcMaxPool", versions=(1,), domain=MICROSOFT)
def nhwc_max_pool(
    b: Builder, x: Value, /, *, kernel_shape: Ints, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    dilations: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return b.move_axis(b.emit(p.MAX_POOL, b.move_axis(x, -1, 1), window=window), 1, -1)


@converter("QLinearReduceMean", versions=(1,), domain=MICROSOFT)
def qlinear_reduce_mean(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None = None, /, *, axes: Ints = (), keepdims: int = 1,
) -> Value:  # fmt: skip
    real = b.dequantize(x, *per_tensor(b, x_scale, x_zero_point, x.dtype))
    mean = b.reduce(real, p.Reduction.MEAN, axes or None, keepdims=bool(keepdims))
    return b.quantize(mean, *per_tensor(b, y_scale, y_zero_point, x.dtype))


@converter("ReduceSumInteger", versions=(1,), domain=MICROSOFT)
def reduce_sum_integer(b: Builder, x: Value, /, *, axes: Ints = (), keepdims: int = 1) -> Value:
    check_dtype(x, EIGHT_BIT, "the input")
    wide = b.cast(x, INT32 if x.dtype == INT8 else UINT32)
    return b.reduce(wide, p.Reduction.SUM, axes or None, keepdims=bool(keepdims))


@converter("QLinearSoftmax", versions=(1,), domain=MICROSOFT)
def qlinear_softmax(
    b: Builder, x: Value, x_scale: Value, x_zero_point: Value | None, y_scale: Value,
    y_zero_point: Value | None, /, *, opset: int, axis: int = -1,
) -> Value:  # fmt: skip
    source = per_tensor(b, x_scale, x_zero_point, x.dtype)
    target = per_tensor(b, y_scale, y_zero_point, x.dtype)

    def softmax(rows: Value, along: int) -> Value:
        return b.emit(p.QUANTIZED_SOFTMAX, rows, *source, *target, axis=along)

    return softmax(x, axis) if opset >= 13 else along_flattened(b, x, axis, softmax)
