"""Matrix products of 8-bit and 4-bit floats. They are summed in float32."""

import ml_dtypes
import numpy as np

from quantir.op_converters.formulas import formula
from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.shared.checks import checked, shaped
from quantir.op_converters.shared.low_bit_product import low_bit_product
from quantir.op_converters.standard.activations import gelu, relu
from quantir.op_converters.standard.linear_algebra import gemm
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType, from_onnx
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank

_E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
_E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
_CODES = (_E4M3, np.dtype(ml_dtypes.float8_e5m2))
_REALS = (FLOAT16, BFLOAT16, FLOAT32)


def _unscaled(b: Builder, x: Value, scale: Value | None) -> Value:
    """Only float8 has a scale. The schema does not say what another type would do with one."""
    if scale is None:
        return x
    return checked(b, x, b.equal(scale, 1), f"{scale.label} must be 1 for a tensor of {x.dtype}")


def _real(b: Builder, x: Value, scale: Value | None) -> Value:
    check_dtype(x, (*_CODES, *_REALS), x.label)
    if x.dtype in _REALS:
        return b.cast(_unscaled(b, x, scale), FLOAT32)
    scale = b.scalar(scale, scale.label) if scale else b.constant(1, FLOAT32)
    return b.dequantize(x, scale, b.constant(0, x.dtype))


@converter("GemmFloat8", versions=(1,), domain=MICROSOFT)
@formula
def gemm_float8(
    b: Builder, left: Value, right: Value, bias: Value | None = None,
    left_scale: Value | None = None, right_scale: Value | None = None, y_scale: Value | None = None,
    /, *, activation: str = "NONE", alpha: float = 1.0, beta: float = 0.0, dtype: int = 1,
    transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    """As in cuBLASLt, every scale multiplies, and GELU is the approximation with tanh."""
    check_choice("activation", activation, ["NONE", "RELU", "GELU"])
    result = from_onnx(dtype)
    check_choice("dtype", result.name, [each.name for each in (*_CODES, *_REALS)])
    operands = (
        _real(b, left, left_scale),
        _real(b, right, right_scale),
        bias and _real(b, bias, None),
    )
    y = gemm(b, *operands, alpha=alpha, beta=beta, transA=transA, transB=transB)
    if activation != "NONE":
        y = relu(b, y) if activation == "RELU" else gelu(b, y, approximate="tanh")
    if result in _REALS:
        return _unscaled(b, b.cast(y, result), y_scale)
    y = b.mul(y, b.scalar(y_scale, "scaleY")) if y_scale else y
    return b.quantize(y, b.like(1, y), b.constant(0, result))


def _block_scales(b: Builder, x: Value, codes: Value, scales: Value, block_size: int) -> Value:
    check_dtype(x, _REALS, "the input")
    check_rank(codes, 2, "B")
    if block_size < 1:
        raise ModelError(f"block_size={block_size} must be positive")
    blocks = b.div(b.add(b.dim(codes, 1), block_size - 1), block_size)
    return shaped(b, b.cast(scales, FLOAT32), [b.dim(codes, 0), blocks], "the weights' scale")


def _biased(b: Builder, y: Value, bias: Value | None, dtype: DType) -> Value:
    bias = bias and shaped(b, b.cast(bias, FLOAT32), [b.dim(y, -1)], "the bias")
    return b.cast(b.add(y, bias), dtype)


@converter("MatMulBlockQuantizedFp4Weight", versions=(1,), domain=MICROSOFT)
@formula
def matmul_block_quantized_fp4_weight(
    b: Builder, x: Value, data: Value, scales: Value, global_scale: Value,
    input_scale: Value | None = None, bias: Value | None = None, /, *, block_size: int = 16,
) -> Value:  # fmt: skip
    """The schema rounds the weights to the input's type, and gives `input_scale` no effect."""
    check_dtype(scales, [UINT8], "weight_scale")
    codes = b.emit(p.UNPACK, data, dtype=_E2M1, count=2 * data.size(1))
    scale = _block_scales(b, x, codes, b.emit(p.BITCAST, scales, dtype=_E4M3), block_size)
    scale = b.mul(scale, b.scalar(global_scale, "weight_scale_2"))
    weights = b.dequantize(codes, scale, b.constant(0, _E2M1), ((0, 1), (1, block_size)))
    weights = b.cast(b.cast(weights, x.dtype), FLOAT32)
    return _biased(b, b.matmul(b.cast(x, FLOAT32), b.transpose(weights, (1, 0))), bias, x.dtype)


@converter("MatMulBlockQuantizedFp8Weight", versions=(1,), domain=MICROSOFT)
@formula
def matmul_block_quantized_fp8_weight(
    b: Builder, x: Value, codes: Value, scales: Value, x_scale: Value | None = None,
    bias: Value | None = None, /, *, block_size: int = 128,
) -> Value:  # fmt: skip
    scale, zero = _block_scales(b, x, codes, scales, block_size), b.constant(0, _E4M3)
    real = b.cast(x, FLOAT32)
    if x_scale is not None:
        step = b.scalar(x_scale, "a_scale")
        real = b.dequantize(b.quantize(real, step, zero), step, zero)
    return _biased(b, low_bit_product(b, real, codes, scale, zero, block_size), bias, x.dtype)
