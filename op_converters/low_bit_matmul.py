"""Float matrix products with weights stored in blocks of a few bits."""

from quantir.op_converters.registry import MICROSOFT, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, UINT2, UINT4, UINT8
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype

CODE_TYPES = {2: UINT2, 4: UINT4, 8: UINT8}
_INT8_ACTIVATIONS = 4  # the accuracy_level that rounds each block of the input to 8 bits


def unpacked(b: Builder, data: Value, bits: int, count: int) -> Value:
    """The first `count` unsigned codes of each row of bytes."""
    check_choice("bits", bits, list(CODE_TYPES))
    check_dtype(data, [UINT8], f"the packed tensor {data.label}")
    if bits < 8:
        return b.emit(p.UNPACK, data, dtype=CODE_TYPES[bits], count=count)
    return data if data.dim(-1) == count else b.slice(data, -1, 0, count)


@converter("MatMulNBits", versions=(1,), domain=MICROSOFT)
def matmul_nbits(
    b: Builder, x: Value, data: Value, scales: Value, zero_points: Value | None = None,
    g_idx: Value | None = None, bias: Value | None = None, /, *, K: int, N: int, block_size: int,
    bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
) -> Value:  # fmt: skip
    check_choice("weight_prepacked", weight_prepacked, [0])
    check_choice("accuracy_level", accuracy_level, range(5))
    if min(K, N, block_size) < 1:
        raise ModelError(f"K={K}, N={N} and block_size={block_size} must be positive")
    count = -(-K // block_size)
    blocks = ((0, 1), (1, block_size))
    codes = unpacked(b, b.reshape(data, [N, count * block_size * bits // 8]), bits, K)
    scale = b.cast(b.reshape(scales, [N, count]), FLOAT32)
    if zero_points is None:
        zero_point = b.constant(2 ** (bits - 1), codes.dtype)
    elif zero_points.dtype == UINT8:
        zero_point = unpacked(b, b.reshape(zero_points, [N, -(-count * bits // 8)]), bits, count)
    else:
        zero_point = b.reshape(zero_points, [N, count])
    real = b.cast(x, FLOAT32)
    if g_idx is None and zero_point.dtype == codes.dtype:
        weights = b.dequantize(codes, scale, zero_point, blocks)
        if accuracy_level == _INT8_ACTIVATIONS and not (bits == 2 and block_size in (16, 256)):
            real = b.emit(p.ROUND_BLOCKS, real, block=min(block_size, 256))
    else:
        group = b.div(b.arange(K), block_size) if g_idx is None else b.slice(g_idx, 0, 0, K)
        offset = b.gather(b.mul(b.cast(zero_point, FLOAT32), scale), group, 1)
        weights = b.sub(b.mul(b.cast(codes, FLOAT32), b.gather(scale, group, 1)), offset)
    y = b.matmul(real, b.transpose(weights, (1, 0)))
    return b.cast(b.add(y, bias and b.cast(bias, FLOAT32)), x.dtype)
