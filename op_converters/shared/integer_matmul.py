"""The product of two matrices of codes, and the real values that its accumulators stand for."""

from quantir.op_converters.shared.quant_params import per_column, per_row, scale_of, zero_point_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import check_broadcasts_to


def is_vector(x: Value) -> bool:
    return x.shape is not None and x.rank == 1


def as_matrix(b: Builder, x: Value, new_axis: int) -> Value:
    return b.unsqueeze(x, [new_axis]) if is_vector(x) else x


def integer_matmul(
    b: Builder, left: Value, left_zero_point: Value | None, right: Value,
    right_zero_point: Value | None, bias: Value | None = None,
) -> Value:  # fmt: skip
    """The int32 sums. A vector operand counts as a matrix, and its axis stays in the result."""
    return b.emit(
        p.MATMUL_INTEGER,
        as_matrix(b, left, 0),
        per_row(b, zero_point_of(b, left_zero_point, left.dtype)),
        as_matrix(b, right, 1),
        per_column(b, zero_point_of(b, right_zero_point, right.dtype)),
        bias,
    )


def dequantized_sums(b: Builder, sums: Value, left_scale: Value, right_scale: Value) -> Value:
    """The float32 values that the sums stand for. The scales are multiplied first."""
    factor = b.mul(left_scale, per_column(b, scale_of(b, right_scale)))
    check_broadcasts_to(factor.shape, sums.shape, "a scale")
    return b.mul(b.cast(sums, FLOAT32), factor)
