"""Conversions between real numbers and quantized codes."""

from quantir.op_converters.parameters import Parameters, onnx_blocks, simplest, zero_point_of
from quantir.op_converters.registry import MICROSOFT, Node, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT_TYPES, INT32, UINT8
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype

_VERSIONS = (10, 13, 19, 21, 23, 24, 25, 28)


@converter("QuantizeLinear", versions=_VERSIONS)
@converter("QuantizeLinear", versions=(1,), domain=MICROSOFT)
def quantize_linear(
    b: Builder, x: Value, scale: Value, zero_point: Value | None = None, /, *, node: Node,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0,
    saturate: int = 1,
) -> Value:  # fmt: skip
    check_dtype(x, (*FLOAT_TYPES, INT32), "the input")
    check_dtype(scale, (*FLOAT_TYPES, INT32, FLOAT8_E8M0), "the scale")
    codes = dtypes.from_onnx(output_dtype) if output_dtype else UINT8
    if output_dtype and zero_point is not None and zero_point.dtype != codes:
        raise ModelError(f"output_dtype is {codes}, but the zero point is {zero_point.dtype}")
    if precision:
        division = dtypes.from_onnx(precision)
    elif scale.dtype in FLOAT_TYPES and (node.version >= 23 or scale.dtype.itemsize > 4):
        division = scale.dtype
    else:  # the older versions leave the precision open, and ONNX Runtime widens
        division = FLOAT32
    parameters = Parameters(
        b.cast(simplest(b, scale), division), zero_point_of(b, zero_point, codes)
    )
    blocks = onnx_blocks(x, parameters, axis, block_size)
    return b.quantize(b.cast(x, division), *parameters, blocks, saturate=bool(saturate))


@converter("DequantizeLinear", versions=_VERSIONS)
@converter("DequantizeLinear", versions=(1,), domain=MICROSOFT)
def dequantize_linear(
    b: Builder, x: Value, scale: Value, zero_point: Value | None = None, /, *,
    axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Value:  # fmt: skip
    check_dtype(scale, (*FLOAT_TYPES, FLOAT8_E8M0), "the scale")
    result = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    if result not in FLOAT_TYPES:
        raise ModelError(f"cannot dequantize to {result}: set output_dtype to a float type")
    if scale.dtype != result:  # the product rounds once, so the scale is not narrowed first
        scale = b.cast(scale, FLOAT32)
    parameters = Parameters(simplest(b, scale), zero_point_of(b, zero_point, x.dtype))
    blocks = onnx_blocks(x, parameters, axis, block_size)
    return b.cast(b.dequantize(x, *parameters, blocks), result)


@converter("DynamicQuantizeLinear", versions=(11,))
def dynamic_quantize_linear(b: Builder, x: Value, /) -> Results:
    return b.emit_many(p.DYNAMIC_QUANTIZE, x)
