"""The product with blockwise weights, in the one form that back ends and kernels look for."""

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value

INT8_ACTIVATIONS = 4
"""The accuracy_level that rounds each block of the input to 8 bits."""
LONGEST_ROUNDED_BLOCK = 256


def low_bit_product(
    b: Builder, x: Value, codes: Value, scale: Value, zero_point: Value, block: int,
    rounds_input: bool = False,
) -> Value:  # fmt: skip
    """`x` times the transposed weights, whose rows have a scale for each `block` of codes."""
    weights = b.cast(b.dequantize(codes, scale, zero_point, ((0, 1), (1, block))), x.dtype)
    if rounds_input:
        x = b.emit(p.ROUND_BLOCKS, x, block=min(block, LONGEST_ROUNDED_BLOCK))
    return b.matmul(x, b.transpose(weights, (1, 0)))
