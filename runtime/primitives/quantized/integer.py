"""Exact integer matrix products and convolutions, computed on float BLAS.

numpy's integer matmul is some 60 times slower than float32's, and floats add integers exactly as
long as every partial sum fits the significand. So the inner axis is cut into parts for which the
actual weights guarantee that, and the parts are added as integers. Sums wrap in 32 bits,
unless a product of 16-bit codes has an int64 bias, which asks for int64 sums as it does in TFLite.
"""

import math
from functools import partial

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    SIXTEEN_BIT,
    UINT8,
    Array,
    DType,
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
from quantir.runtime.ir.types import TensorType, check_broadcasts_to
from quantir.runtime.ir.writer import Writer
from quantir.runtime.primitives.elementwise import MOD
from quantir.runtime.primitives.images.channels_last import image_primitive
from quantir.runtime.primitives.images.window import Window, channels_first, channels_last
from quantir.runtime.primitives.linear import (
    CONV,
    MATMUL,
    conv_result_shape,
    conv_shape,
    convolve,
    convolve_depthwise,
    filter_matrices,
    matmul_shape,
    multiply_matrices,
)


def centered(codes: Array, zero_point: Array, dtype: DType) -> Array:
    result = codes.astype(dtype)
    if zero_point.any():
        result -= zero_point.astype(dtype)
    return result


class ExactMatrix:
    """The right operand of integer products, prepared once: [..., inner, columns]."""

    def __init__(self, codes: Array, zero_point: Array, left_dtype: DType) -> None:
        self.dtype = FLOAT32 if codes.itemsize == left_dtype.itemsize == 1 else FLOAT64
        self.matrix = centered(codes, zero_point, self.dtype)
        largest_left = 256**left_dtype.itemsize - 1
        budget = 2 ** (np.finfo(self.dtype).nmant + 1) // largest_left
        inner = codes.shape[-2]
        self.parts = [slice(None)]
        if inner * (256**codes.itemsize - 1) > budget:
            magnitudes = np.abs(self.matrix)
            count = 1
            while (excess := self._heaviest_part(magnitudes) / budget) > 1:
                count = math.ceil(count * excess)
                length = -(-inner // count)
                self.parts = [slice(start, start + length) for start in range(0, inner, length)]

    def _heaviest_part(self, magnitudes: Array) -> float:
        sums = (magnitudes[..., part, :].sum(-2, FLOAT64) for part in self.parts)
        return max(float(column_sums.max(initial=0)) for column_sums in sums)

    def multiply(self, left: Array, dtype: DType = INT32) -> Array:
        """The integer product with `left`, which holds centered codes as `self.dtype`."""
        first, *others = (
            self.wrapped(multiply_matrices(left[..., part], self.matrix[..., part, :]), dtype)
            for part in self.parts
        )
        for other in others:
            first += other
        return first

    def wrapped(self, sums: Array, dtype: DType) -> Array:
        return (sums if self.dtype == FLOAT32 else sums.astype(INT64)).astype(dtype, copy=False)

    def product(self, a: Array, a_zero_point: Array, bias: Array | None = None) -> Array:
        dtype = INT32 if bias is None else bias.dtype
        sums = self.multiply(centered(a, a_zero_point, self.dtype), dtype)
        if bias is not None:
            sums += bias
        return sums


def _sums_dtype(x: Value, w: Value, bias: Value | None) -> DType:
    if bias is None:
        return INT32
    is_wide = x.dtype in SIXTEEN_BIT or w.dtype in SIXTEEN_BIT
    check_dtype(bias, [INT32, INT64] if is_wide else [INT32], "the bias")
    return bias.dtype


def _matmul_integer_type(
    x: Value, x_zero_point: Value, w: Value, w_zero_point: Value, bias: Value | None = None
) -> TensorType:
    for codes, zero_point in ((x, x_zero_point), (w, w_zero_point)):
        check_dtype(codes, (*EIGHT_BIT, *SIXTEEN_BIT), "an integer product's operand")
        common_dtype(codes, zero_point)
        check_broadcasts_to(zero_point.shape, codes.shape, "the zero point")
        if codes.shape is not None and codes.rank < 2:
            raise ModelError(f"an integer product's operand must be a matrix, not {codes.type}")
    shape = matmul_shape(x, w)
    if bias is not None:
        check_broadcasts_to(bias.shape, shape, "the bias")
    return TensorType(_sums_dtype(x, w, bias), shape)


def matmul_integer(
    a: Array, a_zero_point: Array, b: Array, b_zero_point: Array, bias: Array | None = None
) -> Array:
    return ExactMatrix(b, b_zero_point, a.dtype).product(a, a_zero_point, bias)


def _uniform(b: Builder, zero_point: Value) -> Value:
    """A scalar if the entries are all the same: few runtimes take any other zero point."""
    entries = zero_point.constant
    if entries is None or not entries.size or (entries != entries.flat[0]).any():
        return zero_point
    return b.constant(entries.flat[0]) if entries.ndim else zero_point


def _export_matmul_integer(
    w: Writer, a: Value, a_zero: Value, b: Value, b_zero: Value, bias: Value | None = None
) -> Value:
    a_zero, b_zero = _uniform(w, a_zero), _uniform(w, b_zero)
    by_column = b.shape is not None and b_zero.shape == b.shape[1:] and b.rank == 2
    eight_bit = a.dtype in EIGHT_BIT and b.dtype in EIGHT_BIT
    if eight_bit and a_zero.shape == () and (b_zero.shape == () or by_column):
        return w.add(w.node("MatMulInteger", a, b, a_zero, b_zero), bias)
    dtype = _sums_dtype(a, b, bias)
    left, right = (w.sub(w.cast(x, dtype), w.cast(z, dtype)) for x, z in ((a, a_zero), (b, b_zero)))
    return w.add(w.matmul(left, right), bias)


MATMUL_INTEGER = Primitive(
    "matmul_integer",
    _matmul_integer_type,
    matmul_integer,
    export=_export_matmul_integer,
    traits=Trait.PRODUCT,
    base=MATMUL,
    terms=MATMUL.terms,
    accuracy=Accuracy.EXACT,
    meaning="`(x - x_zero_point) @ (w - w_zero_point) + bias`, exact but for wrapping in 32 bits."
    " The zero points and the bias broadcast as in numpy. With 16-bit codes the bias may be int64,"
    " and the sums then are.",
)


class ExactFilters:
    """The weights of an integer convolution, prepared once."""

    def __init__(
        self, w: Array, zero_point: Array, window: Window, group: int, x_dtype: DType = INT8
    ) -> None:
        self.window, self.group, self.count = window, group, len(w)
        offsets = np.broadcast_to(zero_point, len(w)).reshape(group, 1, len(w) // group)
        self.filters = ExactMatrix(filter_matrices(w, group), offsets, x_dtype)
        self.depthwise = group == len(w) and w.shape[1] == 1 and len(self.filters.parts) == 1

    def product(self, x: Array, zero_point: Array, bias: Array | None = None) -> Array:
        shape = conv_result_shape(x, self.count, self.window)
        real, dtype = self.filters.dtype, INT32 if bias is None else bias.dtype
        padded = self.window.pad(centered(channels_last(x), zero_point, real), 0, real)
        if self.depthwise:
            reals = convolve_depthwise(padded, self.window, shape, self.filters.matrix)
            sums = self.filters.wrapped(reals, dtype)
        else:
            multiply = partial(self.filters.multiply, dtype=dtype)
            sums = convolve(padded, self.window, shape, dtype, self.group, multiply)
        if bias is not None:
            sums += bias
        return channels_first(sums)


def _conv_integer_type(
    x: Value,
    x_zero_point: Value,
    w: Value,
    w_zero_point: Value,
    bias: Value | None = None,
    *,
    window: Window,
    group: int,
) -> TensorType:
    check_dtype(x, (*EIGHT_BIT, *SIXTEEN_BIT), "an integer convolution's operand")
    check_dtype(w, EIGHT_BIT, "an integer convolution's operand")
    common_dtype(x, x_zero_point)
    common_dtype(w, w_zero_point)
    dtype = _sums_dtype(x, w, bias)
    shape = conv_shape(x, w, bias, window, group)
    check_rank(x_zero_point, 0, "the input's zero point")
    check_broadcasts_to(w_zero_point.shape, shape[1:2], "the weight's zero point")
    return TensorType(dtype, shape)


def _conv_integer(
    x: Array,
    x_zero_point: Array,
    w: Array,
    w_zero_point: Array,
    bias: Array | None = None,
    *,
    window: Window,
    group: int,
) -> Array:
    return ExactFilters(w, w_zero_point, window, group, x.dtype).product(x, x_zero_point, bias)


def _export_conv_integer(
    w: Writer, x: Value, x_zero: Value, filters: Value, filter_zero: Value,
    bias: Value | None = None, *, window: Window, group: int,
) -> Value:  # fmt: skip
    def convolved(codes: Value, zero_point: Value) -> Value:
        operands = (codes, filters, zero_point, _uniform(w, filter_zero))
        types = [
            _conv_integer_type(codes, zero_point, filters, filter_zero, window=window, group=group)
        ]
        (sums,) = w.nodes(
            "ConvInteger", *operands, types=types, group=group, **window.onnx_attributes()
        )
        return w.cast(sums, _sums_dtype(x, filters, bias))

    if x.dtype in EIGHT_BIT:
        sums = convolved(x, x_zero)
    else:  # ConvInteger takes bytes, and is linear
        whole = [w.sub(w.cast(v, INT32), int(np.iinfo(x.dtype).min)) for v in (x, x_zero)]
        high = convolved(*(w.cast(w.div(v, 256), UINT8) for v in whole))
        low = convolved(*(w.cast(w.binary(MOD, v, 256), UINT8) for v in whole))
        sums = w.add(w.mul(high, 256), low)
    return w.add(sums, bias and w.unsqueeze(bias, range(1, window.rank + 1)))


CONV_INTEGER = image_primitive(
    "conv_integer",
    _conv_integer_type,
    _conv_integer,
    export=_export_conv_integer,
    traits=Trait.PRODUCT | Trait.COSTLY,
    base=CONV,
    terms=CONV.terms,
    accuracy=Accuracy.EXACT,
    meaning="`conv(x - x_zero_point, w - w_zero_point) + bias`, exact but for wrapping in 32"
    " bits. Padding adds nothing to a sum. `w_zero_point` has one entry, or one for each"
    " filter. With 16-bit codes in `x` the bias may be int64, and the sums then are.",
)
