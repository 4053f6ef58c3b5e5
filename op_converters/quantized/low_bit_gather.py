"""Lookups in tables that are stored in blocks of a few bits."""

from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.shared.unpacking import CODE_TYPES, unpack_codes
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import UINT8, is_float
from quantir.runtime.ir.gathering import gather_and_dequantize
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank, common_dtype
from quantir.runtime.ir.types import normalize_axis


@converter("GatherBlockQuantized", versions=(1,), domain=MICROSOFT)
def gather_block_quantized(
    b: Builder, data: Value, indices: Value, scales: Value, zero_points: Value | None = None, /, *,
    bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Value:  # fmt: skip
    """An index out of range is an error here, where ONNX Runtime gives zeros."""
    common_dtype(data, zero_points)
    check_rank(scales, data.rank, "the scale")
    if block_size < (0 if is_float(data.dtype) else 1):
        raise ModelError(f"block_size={block_size} is not valid for {data.dtype} data")
    default_zero = 0
    if data.dtype == UINT8:
        check_choice("bits", bits, list(CODE_TYPES))
        default_zero = 2 ** (bits - 1)
        if bits < 8:
            data = unpack_codes(b, data, bits, data.size(-1) * 8 // bits)
            zero_points = zero_points and _unpacked_like(b, zero_points, bits, scales)
    operands = (data, scales, zero_points or b.constant(default_zero, data.dtype))
    blocks = _blocks(scales, normalize_axis(quantize_axis, data.rank), block_size)
    # The pass that gathers early moves these gathers ahead of the unpacking too.
    return gather_and_dequantize(b, operands, blocks, indices, gather_axis, b.gather)


def _unpacked_like(b: Builder, zero_points: Value, bits: int, scales: Value) -> Value:
    count = scales.size(-1)
    if zero_points.size(-1) != -(-count * bits // 8):
        raise ModelError(f"zero points {zero_points.type} do not fit scales {scales.type}")
    return unpack_codes(b, zero_points, bits, count)


def _blocks(scales: Value, quantize_axis: int, block_size: int) -> p.Blocks:
    """An axis along which the scale has size 1 is a single block."""
    sizes = [0 if dim == 1 else 1 for dim in scales.dims]
    sizes[quantize_axis] = block_size
    if block_size == 0 and scales.size(quantize_axis) != 1:
        raise ModelError(f"block_size=0 needs one scale along axis {quantize_axis}")
    return tuple(enumerate(sizes))
