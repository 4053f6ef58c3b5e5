"""Conversions between real numbers and quantized codes. Parameters are ordinary operands."""

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder, by_decomposition
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT8_E8M0,
    FLOAT32,
    FLOAT64,
    FLOAT_TYPES,
    INDEX_TYPES,
    INT32,
    INT64,
    SIXTEEN_BIT,
    UINT8,
    Array,
    DType,
    integer_range,
    is_float,
    is_integer,
    widened,
    working_type,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import (
    Accuracy,
    Primitive,
    Trait,
    check_dtype,
    check_rank,
    common_dtype,
)
from quantir.runtime.ir.types import (
    Blocks,
    TensorType,
    check_broadcasts_to,
    element_count,
    equal_dim,
    format_shape,
    normalize_axes,
)
from quantir.runtime.ir.writer import Writer, as_node
from quantir.runtime.primitives.casting import convert, saturating_convert
from quantir.runtime.primitives.elementwise import ABS, ROUND
from quantir.runtime.primitives.quantized.scale_layouts import (
    aligned,
    from_broadcast,
    to_onnx_layout,
)
from quantir.runtime.primitives.reduction import Reduction
from quantir.runtime.primitives.shaping import PAD, PadMode


def round_and_saturate(scaled: Array, zero_point: Array | int, dtype: DType) -> Array:
    """Round half to even, then add the zero point, then saturate. NaN gives the lowest code."""
    low, high = integer_range(dtype)
    codes = np.asarray(np.rint(scaled))
    codes += convert(np.asarray(zero_point), dtype=codes.dtype)
    np.clip(codes, low, high, out=codes)
    if codes.size and np.isnan(codes.max()):
        codes[np.isnan(codes)] = low
    return convert(codes, dtype=dtype)


def _is_code(dtype: DType) -> bool:
    if is_integer(dtype):
        return dtype.itemsize <= 2
    return is_float(dtype) and dtype.itemsize == 1 and dtype != FLOAT8_E8M0  # which has no zero


def _covers(count: int, block: int, size: int) -> bool:
    if block:
        return count == -(-size // block)
    return size % count == 0 if count else size == 0


def _check_parameter(x: Value, parameter: Value, blocks: Blocks, what: str) -> None:
    if not parameter.shape:
        return
    fits = parameter.rank == len(blocks)
    for count, (axis, block) in zip(parameter.shape, blocks, strict=False):
        size = x.dim(axis)
        if isinstance(size, int) and isinstance(count, int):
            fits &= _covers(count, block, size) or element_count(parameter.shape) == 1
    if not fits:
        layout = ", ".join(f"{block or 'even'} along axis {axis}" for axis, block in blocks)
        raise ModelError(
            f"the {what} of shape {format_shape(parameter.shape)} does not fit {x.type}"
            f" ({f'blocks of {layout}' if blocks else 'per-tensor'})"
        )


def _check_parameters(x: Value, scale: Value, zero_point: Value, blocks: Blocks) -> None:
    check_dtype(scale, FLOAT_TYPES, "the scale")
    if any(block < 0 for _, block in blocks):
        raise ModelError(f"block sizes {[block for _, block in blocks]} cannot be negative")
    if x.shape is not None:
        normalize_axes((axis for axis, _ in blocks), x.rank)
    _check_parameter(x, scale, blocks, "scale")
    _check_parameter(x, zero_point, blocks, "zero point")


def spread(parameter: Array, shape: tuple[int, ...], blocks: Blocks) -> Array:
    """A scale or zero point in a form that broadcasts against data of `shape`."""
    if parameter.ndim == 0:
        return parameter
    for position, (axis, block) in enumerate(blocks):
        count, size = parameter.shape[position], shape[axis]
        if count not in (1, size):
            repeated = parameter.repeat(block or size // count, position)
            parameter = repeated[(*[slice(None)] * position, slice(size))]
    padded = parameter.reshape(parameter.shape + (1,) * (len(shape) - parameter.ndim))
    return np.moveaxis(padded, range(len(blocks)), [axis for axis, _ in blocks])


def _quantize_type(
    x: Value, y_scale: Value, y_zero_point: Value, *, blocks: Blocks, saturate: bool,
    fixed: bool = False,
) -> TensorType:  # fmt: skip
    _check_parameters(x, y_scale, y_zero_point, blocks)
    common_dtype(x, y_scale)
    codes = y_zero_point.dtype
    if not _is_code(codes):
        raise ModelError(f"cannot quantize to type {codes}")
    return TensorType(codes, x.shape)


def quantize(
    x: Array, scale: Array, zero_point: Array, *, blocks: Blocks = (), saturate: bool = True,
    **_: bool,
) -> Array:  # fmt: skip
    """A true division in the type of `x`: multiplying by the reciprocal would move ties."""
    scaled = widened(np.asarray(x / spread(scale, x.shape, blocks)))
    offset = spread(zero_point, x.shape, blocks)
    if is_integer(zero_point.dtype):
        return round_and_saturate(scaled, offset, zero_point.dtype)
    shifted = np.where(offset == 0, scaled, scaled + widened(offset))  # keeps the sign of zero
    if saturate:
        return saturating_convert(shifted, zero_point.dtype)
    return convert(shifted, dtype=zero_point.dtype)


def _export_quantize(
    w: Writer,
    x: Value,
    scale: Value,
    zero_point: Value,
    *,
    blocks: Blocks,
    saturate: bool,
    **_: bool,
) -> Value:
    if x.dtype == FLOAT64 and is_integer(zero_point.dtype):  # which QuantizeLinear does not take
        x = w.cast(w.emit(ROUND, w.div(x, aligned(w, scale, x, blocks))), FLOAT32)
        scale = w.like(1, x)
    scale, zero_point, layout = to_onnx_layout(w, x, scale, zero_point, blocks)
    # Before opset 23 the standard leaves open in which precision narrow floats are divided.
    return w.node(
        "QuantizeLinear", x, scale, zero_point, since=0 if x.dtype == FLOAT32 else 23,
        saturate=None if saturate or is_integer(zero_point.dtype) else 0, **layout,
    )  # fmt: skip


def write_quantize(b: Builder, x: Value, scale: Value, zero_point: Value, **fixed: bool) -> Value:
    """`quantize` with parameters that broadcast against `x`."""
    scale, zero_point, blocks = from_broadcast(b, x, scale, zero_point)
    return b.emit(QUANTIZE, x, scale, zero_point, blocks=blocks, saturate=True, **fixed)


def write_rounding(b: Builder, scaled: Value, zero_point: Value) -> Value:
    """`round_and_saturate`, as the last step of a formula."""
    return write_quantize(b, scaled, b.like(1, scaled), zero_point, fixed=True)


QUANTIZE = Primitive(
    "quantize",
    _quantize_type,
    quantize,
    export=_export_quantize,
    traits=Trait.CONVERTS | Trait.ANY_ORDER,
    axes=("blocks",),
    accuracy=Accuracy.EXACT,
    meaning="`saturate(round(x / y_scale) + y_zero_point)`, with a true division in the type of"
    " `x`. NaN gives the lowest integer code. Float codes are `x / y_scale + y_zero_point`"
    " rounded to their type, and saturate only if `saturate`. `fixed` marks a part of one"
    " operator's formula, which QDQ fusion must leave as it is.",
)


def _dequantize_type(
    x: Value, x_scale: Value, x_zero_point: Value, *, blocks: Blocks, fixed: bool = False
) -> TensorType:
    _check_parameters(x, x_scale, x_zero_point, blocks)
    codes = common_dtype(x, x_zero_point)
    if codes != INT32 and not _is_code(codes):
        raise ModelError(f"cannot dequantize from type {codes}")
    return TensorType(x_scale.dtype, x.shape)


def dequantize(
    x: Array, scale: Array, zero_point: Array, *, blocks: Blocks = (), **_: bool
) -> Array:
    factor = widened(scale)
    exact = INT64 if x.dtype == INT32 else factor.dtype
    real = convert(x, dtype=exact)
    offset = convert(zero_point, dtype=exact)
    if offset.any():
        real -= spread(offset, x.shape, blocks)
    real = real.astype(factor.dtype, copy=False)
    real *= spread(factor, x.shape, blocks)
    return real.astype(scale.dtype, copy=False)


def _export_dequantize(
    w: Writer, x: Value, scale: Value, zero_point: Value, *, blocks: Blocks, **_: bool
) -> Value:
    centered = zero_point.constant is not None and not widened(zero_point.constant).any()
    if scale.dtype == FLOAT64 or (x.dtype == INT32 and not centered):  # not in DequantizeLinear
        wide = working_type(scale.dtype)
        offset = aligned(w, w.cast(zero_point, FLOAT64), x, blocks)
        steps = w.cast(w.sub(w.cast(x, FLOAT64), offset), wide)
        return w.cast(w.mul(steps, aligned(w, w.cast(scale, wide), x, blocks)), scale.dtype)
    scale, zero_point, layout = to_onnx_layout(w, x, scale, zero_point, blocks)
    omitted = centered and "block_size" in layout  # it would be as large as the scale
    return w.node("DequantizeLinear", x, scale, None if omitted else zero_point, **layout)


def write_dequantize(b: Builder, x: Value, scale: Value, zero_point: Value) -> Value:
    """`dequantize` with parameters that broadcast against `x`."""
    scale, zero_point, blocks = from_broadcast(b, x, scale, zero_point)
    return b.emit(DEQUANTIZE, x, scale, zero_point, blocks=blocks)


# Never folded: that would quadruple a weight's memory and hide the pattern that fusion looks for.
DEQUANTIZE = Primitive(
    "dequantize",
    _dequantize_type,
    dequantize,
    foldable=False,
    export=_export_dequantize,
    traits=Trait.CONVERTS | Trait.ANY_ORDER,
    axes=("blocks",),
    accuracy=Accuracy.ARITHMETIC,
    meaning="`(x - x_zero_point) * x_scale`: subtracts exactly, multiplies once in at least"
    " float32, and rounds to the scale's type. `fixed` is as in `quantize`.",
)


def _dynamic_quantize_type(x: Value) -> tuple[TensorType, ...]:
    check_dtype(x, [FLOAT32], "the input")
    return TensorType(UINT8, x.shape), TensorType(FLOAT32, ()), TensorType(UINT8, ())


def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    low, high = (extreme.reduce(x, None, initial=0) for extreme in (np.fmin, np.fmax))  # skips NaN
    scale = np.asarray(1 if high == low else (high - low) / np.float32(255), FLOAT32)
    zero_point = round_and_saturate(-(low / scale), 0, UINT8)
    return quantize(x, scale, zero_point), scale, zero_point


def _decompose_dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    numbers = b.where(b.equal(x, x), x, 0)
    low = b.clamp(b.reduce(numbers, Reduction.MIN), None, 0)
    high = b.clamp(b.reduce(numbers, Reduction.MAX), 0)
    scale = b.where(b.equal(high, low), b.like(1, x), b.div(b.sub(high, low), 255))
    zero_point = b.quantize(b.mul(low, -1), scale, b.constant(0, UINT8))
    return b.quantize(x, scale, zero_point), scale, zero_point


DYNAMIC_QUANTIZE = Primitive(
    "dynamic_quantize",
    _dynamic_quantize_type,
    dynamic_quantize,
    export=as_node("DynamicQuantizeLinear"),
    traits=Trait.CONVERTS,
    decompose=_decompose_dynamic_quantize,
    accuracy=Accuracy.EXACT,
    meaning="The uint8 codes of `x`, their scale and their zero point. With `low` and `high` the"
    " extremes of `x` and 0, NaN aside, the scale is `(high - low) / 255`, or 1 if they"
    " are equal, and the zero point is `saturate(round(-low / scale))`.",
)


def _requantize_type(
    sums: Value, x_scale: Value, w_scale: Value, y_scale: Value, y_zero_point: Value
) -> TensorType:
    check_dtype(sums, [INT32, INT64], "the accumulator")
    check_dtype(y_zero_point, (*EIGHT_BIT, *SIXTEEN_BIT), "the output's zero point")
    check_broadcasts_to(y_zero_point.shape, sums.shape, "the output's zero point")
    for factor in (x_scale, w_scale, y_scale):
        check_dtype(factor, [FLOAT32], "a scale")
        check_broadcasts_to(factor.shape, sums.shape, "a scale")
    return TensorType(y_zero_point.dtype, sums.shape)


def requantize(
    sums: Array, a_scale: Array, b_scale: Array, scale: Array, zero_point: Array
) -> Array:
    scaled = sums.astype(FLOAT32)
    scaled *= (a_scale * b_scale) / scale
    return round_and_saturate(scaled, zero_point, zero_point.dtype)


def _decompose_requantize(
    b: Builder, sums: Value, a_scale: Value, b_scale: Value, scale: Value, zero_point: Value
) -> Value:
    factor = b.div(b.mul(a_scale, b_scale), scale)
    return write_rounding(b, b.mul(b.cast(sums, FLOAT32), factor), zero_point)


REQUANTIZE = Primitive(
    "requantize",
    _requantize_type,
    requantize,
    decompose=_decompose_requantize,
    traits=Trait.CONVERTS,
    accuracy=Accuracy.EXACT,
    meaning="`saturate(round(float32(sums) * ((x_scale * w_scale) / y_scale)) + y_zero_point)` in"
    " float32. Every parameter broadcasts against `sums`.",
)


def _round_blocks_type(x: Value, *, block: int) -> TensorType:
    check_dtype(x, [FLOAT32], "the input")
    if block < 1 or x.shape == ():
        raise ModelError(f"cannot split {x.type} into blocks of {block}")
    return x.type


def _round_blocks(x: Array, *, block: int) -> Array:
    if x.size == 0:
        return x
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], block), axis=-1)
    peaks = peaks[..., np.arange(x.shape[-1]) // block]
    inverse = np.float32(127) / peaks
    inverse[np.isinf(inverse)] = 0  # a block of zeros, or so close to them that it overflows
    return np.asarray(np.rint(x * inverse) * (peaks / np.float32(127)))


def _decompose_round_blocks(b: Builder, x: Value, *, block: int) -> Value:
    leading, length = b.shape(x, 0, -1), b.dim(x, -1)
    count = b.div(b.add(length, block - 1), block)
    filler = b.sub(b.mul(count, block), length)
    pads = b.sizes([*[0] * (2 * x.rank - 1), filler])
    whole = b.emit(PAD, x, pads, b.like(0, x), mode=PadMode.CONSTANT)
    rows = b.reshape(whole, [leading, count, block])
    peaks = b.reduce(b.emit(ABS, rows), Reduction.MAX, [-1], keepdims=True)
    inverse = b.div(127, peaks)
    inverse = b.where(b.less(inverse, np.inf), inverse, 0)
    rounded = b.mul(b.emit(ROUND, b.mul(rows, inverse)), b.div(peaks, 127))
    joined = b.reshape(rounded, [leading, b.mul(count, block)])
    return joined if filler.scalar() == 0 else b.slice(joined, -1, 0, length)


ROUND_BLOCKS = Primitive(
    "round_blocks",
    _round_blocks_type,
    _round_blocks,
    decompose=_decompose_round_blocks,
    accuracy=Accuracy.FUNCTION,
    meaning="`round(x * (127 / peak)) * (peak / 127)`, where `peak` is the largest magnitude in"
    " each run of `block` elements along the last axis. It is 0 where `127 / peak`"
    " overflows.",
)


def _scale_groups_type(x: Value, scale: Value, offset: Value, groups: Value) -> TensorType:
    check_dtype(scale, [FLOAT32], "the scale")
    check_dtype(groups, INDEX_TYPES, "the groups")
    for value, rank, what in ((x, 2, "the input"), (scale, 2, "the scale"), (groups, 1, "groups")):
        check_rank(value, rank, what)
    if offset.shape != ():
        check_rank(offset, 2, "an offset that is no scalar")
        for axis in range(2):
            equal_dim(offset.dim(axis), scale.dim(axis), "the sizes of the offset and the scale")
    rows = equal_dim(x.dim(0), scale.dim(0), "the rows of the input and the scale")
    columns = equal_dim(x.dim(1), groups.dim(0), "the input's columns and the groups")
    return TensorType(common_dtype(scale, offset), (rows, columns))


def _decompose_scale_groups(
    b: Builder, x: Value, scale: Value, offset: Value, groups: Value
) -> Value:
    scaled = b.mul(b.cast(x, FLOAT32), b.gather(scale, groups, 1))
    return b.sub(scaled, offset if offset.shape == () else b.gather(offset, groups, 1))


# Never folded, as dequantize is not.
SCALE_GROUPS = Primitive(
    "scale_groups",
    _scale_groups_type,
    by_decomposition(_decompose_scale_groups),
    foldable=False,
    decompose=_decompose_scale_groups,
    accuracy=Accuracy.ARITHMETIC,
    meaning="`x * scale[:, groups] - offset[:, groups]` in float32, for a matrix `x` of any type."
    " The offset may be a scalar.",
)
