"""What all the integer forms share: codes with their scales, and the rescale between them."""

import math
from dataclasses import dataclass

import numpy as np

from quantir.lowering.codes import MOST_STEPS, fixed_codes
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, INT16, INT32, INT64, Array, integer_range
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Pattern
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.passes.qdq.requantizing import scale_of, stored
from quantir.runtime.primitives.fixed_point.rescaling import SHIFTS, multiplier_and_shift, reduced
from quantir.runtime.primitives.fixed_point.rows import ONE

# After the point, so that the roundings of a gain and a bias stay below half a step.
LEAST_BITS = 4
TOO_FINE = "the output's scale is too fine for the precision of the integer form"
NEEDS_SIZES = "its sizes must be fixed: give shapes= or --dim"


@dataclass(frozen=True)
class Codes:
    """Integers with a float64 scale and a zero point, both of which broadcast against them."""

    value: Value
    scale: Array
    zero_point: Value

    @staticmethod
    def of(b: Builder, op: Op, operand: str = "x") -> "Codes":
        """The operand of a `dequantize`, or with "y" the result of a `quantize`."""
        found = fixed_codes(op, operand, "the output" if operand == "y" else "an input")
        scale, zero_point = found.broadcastable(b)
        return Codes(found.codes, scale_of(scale), zero_point)

    @property
    def is_wide(self) -> bool:
        return self.zero_point.dtype == INT16

    @property
    def span(self) -> int:
        """The most steps that a code can be from its zero point."""
        (low, high), zeros = integer_range(self.zero_point.dtype), stored(self.zero_point)
        return max(int(zeros.max()) - low, high - int(zeros.min()))

    def require_one_scale(self) -> None:
        if self.scale.ndim or self.zero_point.shape:
            raise NoMatchError("the input has a scale for each element along an axis")


def real(name: str) -> Pattern:
    return p.DEQUANTIZE().named(name).shared()


def quantized(result: Pattern) -> Pattern:
    return p.QUANTIZE(result.named("y").shared())


def operands_of(b: Rewriter, match: Match) -> list[Codes]:
    """Those of a `quantized` operation as it has them, and last its result."""
    op = match.op("y")
    b.origin, reals = op.origin, (b.uses.made_by(v, p.DEQUANTIZE) for v in op.inputs)
    return [*(Codes.of(b, each) for each in reals if each), Codes.of(b, match.root, "y")]


def is_near(error: float | Array, x: Codes, y: Codes) -> bool:
    """Whether codes that are off by `error` steps are near enough to ONNX's in the scale of `y`."""
    twice = 2 * x.scale < y.scale  # the rescale may round twice
    return bool(np.all((error + twice) * x.scale <= MOST_STEPS * y.scale))


@dataclass(frozen=True)
class Rescaler:
    rounding: str
    functions: str

    def rescale(
        self,
        b: Builder,
        x: Codes,
        factor: Array | tuple[Array, Array],
        y: Codes | None = None,
        *,
        inputs: tuple[Array, ...] = (),
        left_shift: int = 0,
    ) -> Value:
        """By a real factor, or by a multiplier and a shift. Without `y`, the result is int32."""
        multiplier, shift = factor if isinstance(factor, tuple) else multiplier_and_shift(factor)
        if (shift < SHIFTS[0]).any():
            raise NoMatchError(
                "the output's scale is so much finer than the input's that no shift fits"
            )
        scales = y and p.Scales(
            tuple(scale.astype(FLOAT32) for scale in inputs or [x.scale]), y.scale.astype(FLOAT32)
        )
        return b.emit(
            p.RESCALE, x.value, x.zero_point, b.constant(multiplier),
            b.constant(shift, INT32), y.zero_point if y else b.constant(0, INT32),
            rounding=self.rounding, left_shift=left_shift, scales=scales,
        )  # fmt: skip

    def rescale_sums(
        self, b: Builder, sums: Value, factor: Array, y: Codes, *inputs: Array
    ) -> Value:
        return self.rescale(b, Codes(sums, factor, b.like(0, sums)), factor, y, inputs=inputs)

    def rescale_layer(
        self, b: Builder, sums: Value, factor: Array, y: Codes, *inputs: Array
    ) -> Value:
        """A product that reads or writes 16 bits has a multiplier of 16."""
        fixed = multiplier_and_shift(factor)
        if sums.dtype == INT64 or y.is_wide:
            fixed = reduced(*fixed)
        return self.rescale(b, Codes(sums, factor, b.like(0, sums)), fixed, y, inputs=inputs)

    def to_scale(self, b: Builder, x: Codes, y: Codes) -> Value:
        same = np.all(stored(x.zero_point) == stored(y.zero_point)) and np.all(x.scale == y.scale)
        if same and x.value.dtype == y.zero_point.dtype:
            return x.value
        return self.rescale(b, x, x.scale / y.scale, y)

    def rescale_rounded(self, b: Builder, x: Codes, y: Codes, error: float | Array) -> Value:
        if not is_near(error, x, y):
            raise NoMatchError(TOO_FINE)
        return self.to_scale(b, x, y)

    def from_fixed_point(
        self, b: Builder, numbers: Value, gain: Array, y: Codes, bias: Array | float = 0
    ) -> Value:
        """The codes of `numbers * gain + bias`, for int32 numbers within 2^30.

        The last rescale is only a shift, since NPUs have no other for int32.
        """
        gain, bias = gain / y.scale, bias / y.scale
        reach = np.max([np.abs(gain).max() * ONE, 2 * np.abs(bias).max(), 2**16])
        if not reach <= ONE >> LEAST_BITS:
            raise NoMatchError(TOO_FINE)
        step = 2.0 ** math.floor(math.log2(ONE / reach))
        total = b.emit(p.MUL_HIGH, numbers, b.constant(np.rint(gain * step * ONE), INT32))
        total = b.add(total, b.constant(np.rint(bias * step), INT32) if np.any(bias) else None)
        return self.rescale_sums(b, total, np.asarray(1 / step), y, y.scale / step)
