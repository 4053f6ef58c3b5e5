"""Operators on matrices: products, determinants and diagonals."""

from functools import reduce

from quantir.op_converters.registry import converter
from quantir.op_converters.shared.checks import checked
from quantir.op_converters.shared.loop_builder import repeat
from quantir.op_converters.shared.precision import is_whole, rounded_once
from quantir.runtime import primitives as p
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT64, INDEX_TYPES, INT64, is_integer
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank, common_dtype
from quantir.runtime.ir.types import check_broadcasts_to


def _scaled(b: Builder, x: Value, factor: float) -> Value:
    """For integers the factor must be whole. It wraps around as their products do."""
    if factor == 1:
        return x
    return b.mul(x, b.constant(int(factor), x.dtype) if is_integer(x.dtype) else factor)


@converter("MatMul", versions=(1, 9, 13))
def matmul(b: Builder, left: Value, right: Value, /) -> Value:
    return b.matmul(left, right)


@converter("Gemm", versions=(7, 9, 11, 13))
def gemm(
    b: Builder, left: Value, right: Value, bias: Value | None = None, /, *, alpha: float = 1.0,
    beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    check_rank(left, 2, left.label)
    left = b.transpose(left, (1, 0)) if transA else left
    return stacked_gemm(b, left, right, bias, alpha=alpha, beta=beta, transB=transB)


@converter("Gemm", versions=(29,))
@rounded_once
def stacked_gemm(
    b: Builder, left: Value, right: Value, bias: Value | None = None, /, *, alpha: float = 1.0,
    beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    check_rank(right, 2, right.label)
    if transA and left.rank > 1:
        left = b.move_axis(left, -1, -2)
    y = b.matmul(left, b.transpose(right, (1, 0)) if transB else right)
    terms = [(y, alpha)]
    if bias is not None and beta != 0:
        check_broadcasts_to(bias.shape, y.shape, "C")
        terms.append((bias, beta))
    dtype = common_dtype(*(term for term, _ in terms))
    fractions = is_integer(dtype) and not all(is_whole(factor) for _, factor in terms)
    parts = (_scaled(b, b.cast(x, FLOAT64) if fractions else x, factor) for x, factor in terms)
    return b.cast(reduce(b.add, parts), dtype)


@converter("GroupedMatMul", versions=(29,))
def grouped_matmul(
    b: Builder, x: Value, weights: Value, indices: Value, bias: Value | None = None, /, *,
    transB: int = 0,
) -> Value:  # fmt: skip
    """One product for each group that is in use, so that no row gets its own copy of a matrix."""
    for operand, rank in ((x, 2), (weights, 3), (indices, 2), (bias, 2)):
        if operand is not None:
            check_rank(operand, rank, operand.label)
    check_dtype(indices, INDEX_TYPES, "group_indices")
    dtype = common_dtype(x, weights, bias)
    fits = b.equal(b.dim(indices, 0), b.dim(x, 0))
    indices = checked(b, indices, fits, "group_indices must have a row for each token")
    chosen = b.cast(b.flatten(indices), INT64)
    groups = b.emit_many(p.UNIQUE, chosen, axis=0, sorted=True)[0]

    def one_group(inner: Builder, index: Value, results: list[Value]) -> list[Value]:
        group = inner.gather(groups, index, 0)
        places = inner.flatten(inner.emit(p.NONZERO, inner.equal(chosen, group)))
        rows = inner.gather(x, inner.div(places, inner.dim(indices, 1)), 0)
        matrix, offsets = inner.gather(weights, group, 0), bias and inner.gather(bias, group, 0)
        y = gemm(inner, rows, matrix, offsets, transB=transB)
        places = inner.unsqueeze(places, [1])
        return [inner.emit(p.SCATTER_ND, results[0], places, y, combine=p.Combine.NONE)]

    width = b.dim(weights, 1 if transB else 2)
    zeros = b.broadcast(b.constant(0, dtype), [b.dim(chosen, 0), width])
    (y,) = repeat(b, b.dim(groups, 0), [zeros], one_group)
    return b.reshape(y, [b.dim(x, 0), b.dim(indices, 1), width])


@converter("Einsum", versions=(12, 28))
def einsum(b: Builder, first: Value, /, *others: Value, equation: str) -> Value:
    return b.emit(p.EINSUM, first, *others, equation=equation.replace(" ", ""))


@converter("Det", versions=(11, 22))
def det(b: Builder, x: Value, /) -> Value:
    return b.emit(p.DET, x)


def _diagonals(b: Builder, x: Value) -> Value:
    """For each position of a matrix, how far above the main diagonal it lies."""
    return b.sub(b.arange(b.dim(x, -1)), b.unsqueeze(b.arange(b.dim(x, -2)), [1]))


@converter("Trilu", versions=(14,))
def trilu(b: Builder, x: Value, k: Value | None = None, /, *, upper: int = 1) -> Value:
    pair = (b.scalar(k, "k") if k else 0, _diagonals(b, x))
    return b.where(b.binary(p.LESS_EQUAL, *(pair if upper else pair[::-1])), x, 0)


@converter("EyeLike", versions=(9, 22))
def eye_like(b: Builder, x: Value, /, *, dtype: int | None = None, k: int = 0) -> Value:
    check_rank(x, 2, "the input")
    return b.cast(
        b.equal(_diagonals(b, x), k), x.dtype if dtype is None else dtypes.from_onnx(dtype)
    )
