"""Turns a convolution or matrix product of dequantized codes into an integer sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Array,
    DType,
    is_integer,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import NoMatchError
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.ir.types import element_count
from quantir.runtime.passes.qdq.operands import codes_behind
from quantir.runtime.passes.qdq.quantized import Quantized

_INT32_MAX, _INT48_MAX = 2**31 - 1, 2**47 - 1
_SCALE_TOLERANCE = 2.0**-22  # a quantizer may have multiplied the two scales in another precision
_MAX_CUT = 1 / 32  # of an output step

BIAS_OVERFLOW = "the bias might overflow int32, so it is added in floats"


@dataclass(frozen=True)
class Product:
    """An integer product that is yet to be emitted, and the scales that make its sums real."""

    primitive: Primitive
    x: tuple[Value, Value]
    """The codes and their zero point."""
    w: Quantized
    attributes: dict[str, object]
    scales: tuple[Value, Value]
    """Both broadcast against the sums."""
    terms: int
    """How many products each sum has."""

    @staticmethod
    def of(b: Rewriter, op: Op, dtypes: Sequence[DType]) -> "Product":
        is_conv = op.primitive is p.CONV
        x = codes_behind(b, op["x"], "the input", dtypes, axis=None if is_conv else -2)
        filters = -op.attributes["window"].rank - 2 if is_conv else -1
        w = codes_behind(b, op["w"], "the weight", EIGHT_BIT if is_conv else dtypes, axis=filters)
        if min(len(x.codes.shape or ()), len(w.codes.shape or ())) < 2:
            raise NoMatchError("an operand is a vector, or has an unknown rank")
        if is_conv and x.axis == filters + 1 and w.codes.dim(1) == 1:
            x, w = _depthwise(b, x, w) or (x, w)
        x_scale, x_zero = x.broadcastable(b)
        if is_conv:
            kept_axes: tuple[int | None, int] = None, -w.codes.rank
            primitive, terms = p.CONV_INTEGER, element_count(w.codes.dims[1:])
            w_scale, _ = w.broadcastable(b, 1 - w.codes.rank)
        else:
            primitive, w_scale, kept_axes = p.MATMUL_INTEGER, w.scale, (-2, -1)
            terms = element_count(w.codes.dims[-2:-1]) or element_count(x.codes.dims[-1:])
        for codes, kept, what in zip((x, w), kept_axes, ("input", "weight"), strict=True):
            if codes.axis not in (None, kept):
                raise NoMatchError(
                    f"the scales of the {what} vary along an axis that is summed over"
                )
        if terms is None:
            raise NoMatchError("the length of the sums is unknown, so they might overflow int32")
        attributes, scales = dict(op.attributes), (x_scale, w_scale)
        product = Product(primitive, (x.codes, x_zero), w, attributes, scales, terms)
        # ONNX can say a convolution of 16-bit codes only as two of bytes.
        if product.may_overflow() or (
            is_conv and product.is_wide and product._headroom().min() < 0
        ):
            raise NoMatchError(
                f"the sums might overflow {'48 bits' if product.is_wide else 'int32'}"
            )
        return product

    @property
    def spatial(self) -> int:
        """How many axes follow the channels of the sums."""
        return self.w.codes.rank - 2 if self.primitive is p.CONV_INTEGER else 0

    @property
    def is_wide(self) -> bool:
        """With 16-bit codes, the sums have 48 bits."""
        return not {self.x[0].dtype, self.w.codes.dtype} <= {*EIGHT_BIT}

    def may_overflow(self, bias: Value | None = None) -> bool:
        magnitude = np.abs(np.asarray(bias.constant if bias else 0, INT64))
        if self.is_wide:
            bits = 8 * (self.x[0].dtype.itemsize + self.w.codes.dtype.itemsize)
            return bool(np.any((self.terms << bits) + magnitude > _INT48_MAX))
        if np.all(self.terms * 255 * 255 + magnitude <= _INT32_MAX):
            return False
        return bool(np.any(magnitude > self._headroom()))

    def _headroom(self) -> Array:
        """What the largest possible sum of each channel leaves of int32."""
        weights, zero_point = self.w.codes.constant, self.w.zero_point.constant
        if weights is None or zero_point is None:
            return np.asarray(_INT32_MAX - self.terms * 255 * 255)
        if self.primitive is p.CONV_INTEGER:
            weights = weights.reshape(len(weights), self.terms).T
        totals = np.abs(weights.astype(np.int16) - zero_point).sum(-2, INT64)
        return np.asarray(_INT32_MAX - 255 * totals.max(tuple(range(totals.ndim - 1)), initial=0))

    def fitted_bias(self, b: Rewriter, bias: Value, output_scale: Value) -> Value:
        """A bias cut back until no sum can overflow, if the output's steps are too wide to tell.

        Quantizers push the bias of a channel with almost no weight to the very end of int32.
        """
        codes, room = np.asarray(bias.constant, INT64), self._headroom()
        fitted = np.clip(codes, -room, room)
        cut = (codes - fitted).reshape(-1, *[1] * self.spatial)
        x_scale, w_scale = (np.asarray(scale.constant, FLOAT64) for scale in self.scales)
        step = output_scale.constant
        if step is None or not np.all(np.abs(cut * x_scale * w_scale) <= _MAX_CUT * np.abs(step)):
            raise NoMatchError(BIAS_OVERFLOW)
        return b.constant(fitted, INT32)

    def integer_bias(self, b: Rewriter, bias: Value) -> Value:
        """The codes of a bias, if they are in the units of the sums."""
        op = b.uses.made_by(bias, p.DEQUANTIZE)
        if op is None or not is_integer(op["x"].dtype):
            raise NoMatchError("the bias is not quantized to integers, so it is added in floats")
        codes, scale, zero_point = (value.constant for value in op.inputs)
        x_scale, w_scale = (value.constant for value in self.scales)
        if (
            codes is None
            or scale is None
            or zero_point is None
            or x_scale is None
            or w_scale is None
        ):
            raise NoMatchError("the bias or a scale is not constant, so it is added in floats")
        columns = self.w.codes.dim(0 if self.primitive is p.CONV_INTEGER else -1)
        if codes.shape != (columns,) or x_scale.size != 1 or scale.size not in (1, columns):
            raise NoMatchError("the bias is not one value per channel, so it is added in floats")
        expected = x_scale.ravel() * w_scale.ravel()
        if zero_point.any():
            raise NoMatchError("the bias has a zero point, so it is added in floats")
        if not np.allclose(scale, expected, rtol=_SCALE_TOLERANCE, atol=0):
            raise NoMatchError(
                "the bias's scale is not input scale times weight scale, so it is added in floats"
            )
        return op["x"] if codes.dtype == INT32 else b.constant(codes, INT32)

    def sums(self, b: Rewriter, bias: Value | None) -> Value:
        operands = (*self.x, self.w.codes, self.w.zero_point, bias)
        return b.emit(self.primitive, *operands, **self.attributes)

    def real(self, b: Rewriter, sums: Value) -> Value:
        return b.mul(b.cast(sums, FLOAT32), b.mul(*self.scales))


def _depthwise(b: Rewriter, x: Quantized, w: Quantized) -> tuple[Quantized, Quantized] | None:
    """A filter that reads one channel can take over that channel's scale."""
    scales, zero_points, filters = x.scale.constant, x.zero_point.constant, w.codes.dim(0)
    if scales is None or zero_points is None or np.ptp(zero_points) or not isinstance(filters, int):
        return None
    if w.axis not in (None, -w.codes.rank):
        return None
    scale = b.mul(w.scale, b.constant(scales.repeat(filters // scales.size)))
    plain = Quantized(x.codes, b.like(1, scale), b.constant(zero_points.flat[0]))
    return plain, replace(w, scale=scale, blocks=((0, 1),))
