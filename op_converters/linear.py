"""Float matrix products and convolutions."""

from quantir.op_converters.registry import converter
from quantir.op_converters.windows import kernel_of, window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64, is_integer
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints, check_broadcasts_to


def scaled(b: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if is_integer(x.dtype) and not factor.is_integer():
        return b.cast(b.mul(b.cast(x, FLOAT64), factor), x.dtype)
    return b.mul(x, factor)


@converter("MatMul", versions=(1, 9, 13))
def matmul(b: Builder, left: Value, right: Value, /) -> Value:
    return b.matmul(left, right)


@converter("Gemm", versions=(7, 9, 11, 13))
def gemm(
    b: Builder, left: Value, right: Value, bias: Value | None = None, /, *, alpha: float = 1.0,
    beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    for operand in (left, right):
        check_rank(operand, 2, operand.label)
    left = b.transpose(left, (1, 0)) if transA else left
    right = b.transpose(right, (1, 0)) if transB else right
    y = scaled(b, b.matmul(left, right), alpha)
    if bias is None or beta == 0:
        return y
    check_broadcasts_to(bias.shape, y.shape, "C")
    return b.add(y, scaled(b, bias, beta))


@converter("Conv", versions=(1, 11, 22))
def conv(
    b: Builder, x: Value, w: Value, bias: Value | None = None, /, *, auto_pad: str = "NOTSET",
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    return b.emit(p.CONV, x, w, bias, window=window, group=group)


@converter("Einsum", versions=(12, 28))
def einsum(b: Builder, first: Value, /, *others: Value, equation: str) -> Value:
    return b.emit(p.EINSUM, first, *others, equation=equation.replace(" ", ""))


@converter("Det", versions=(11, 22))
def det(b: Builder, x: Value, /) -> Value:
    return b.emit(p.DET, x)
