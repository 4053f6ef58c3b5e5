"""Rescaling by an integer multiplier and a shift, and tables: what hardware has for floats."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder, by_decomposition
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    SIXTEEN_BIT,
    Array,
    integer_range,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype, common_dtype
from quantir.runtime.ir.types import Blocks, TensorType, check_broadcasts_to, shapes_conflict
from quantir.runtime.primitives.elementwise import FLOOR, MOD, SIGN
from quantir.runtime.primitives.quantized.quantization import QUANTIZE
from quantir.runtime.primitives.quantized.scale_layouts import aligned

ROUNDINGS = ("double", "single")
SHIFTS = range(2, 63)  # those that TOSA allows
_RESCALED = (*EIGHT_BIT, *SIXTEEN_BIT, INT32)
TABLE_SIZES = tuple(2**bits + 1 for bits in range(9, 17))
"""How many entries a table of 16-bit codes may have."""
_ALMOST_HALF = float(np.nextafter(np.float32(0.5), 0))  # so that no smaller fraction rounds up


@dataclass(frozen=True, eq=False)
class Scales:
    """The real scales that a multiplier was derived from. No result depends on them."""

    inputs: tuple[Array, ...]
    output: Array

    def __str__(self) -> str:
        *inputs, output = (
            str(scale.ravel()[0]) if scale.size == 1 else f"{scale.size} scales"
            for scale in (*self.inputs, self.output)
        )
        return f"<{', '.join(inputs)} to {output}>"


def multiplier_and_shift(factor: ArrayLike) -> tuple[Array, Array]:
    """int32 (M, s) for which `M / 2**s` is nearest to `factor`. One below 2^-32 counts as 0."""
    fraction, exponent = np.frexp(np.asarray(factor, FLOAT64))
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carry = multiplier == 2**31
    multiplier, shift = np.where(carry, 2**30, multiplier), 31 - exponent - carry
    vanishes = shift > SHIFTS[-1]
    return np.where(vanishes, 0, multiplier).astype(INT32), np.where(vanishes, 31, shift).astype(
        INT32
    )


def reduced(multiplier: Array, shift: Array) -> tuple[Array, Array]:
    """The same with an int16 multiplier, by which a sum of 48 bits stays within 64."""
    rounded = np.minimum((multiplier.astype(INT64) + 2**15) >> 16, 2**15 - 1)
    return np.asarray(rounded, INT16), np.asarray(shift - 16)


def _rescale_type(
    x: Value,
    x_zero_point: Value,
    multiplier: Value,
    shift: Value,
    y_zero_point: Value,
    *,
    rounding: str,
    left_shift: int,
    scales: Scales | None,
) -> TensorType:
    check_choice("rounding", rounding, ROUNDINGS)
    common_dtype(x, x_zero_point)
    check_dtype(multiplier, [INT16, INT32], "a multiplier")
    check_dtype(shift, [INT32], "a shift")
    check_dtype(x, [INT32, INT64] if multiplier.dtype == INT16 else _RESCALED, "what is rescaled")
    check_dtype(y_zero_point, _RESCALED, "what is rescaled")
    for value in (x_zero_point, multiplier, shift, y_zero_point):
        check_broadcasts_to(value.shape, x.shape, "a parameter of rescale")
    if multiplier.constant is None or shift.constant is None:
        raise ModelError("the multiplier and the shift must be constant")
    if (multiplier.constant < 0).any() or not np.isin(shift.constant, SHIFTS).all():
        raise ModelError("a multiplier cannot be negative, and a shift must be from 2 to 62")
    check_choice("left_shift", left_shift, range(31 if multiplier.dtype != INT16 else 1))
    return TensorType(y_zero_point.dtype, x.shape)


def rescale(
    x: Array,
    x_zero_point: Array,
    multiplier: Array,
    shift: Array,
    y_zero_point: Array,
    *,
    rounding: str,
    left_shift: int = 0,
    scales: Scales | None = None,
) -> Array:
    centered, right = x.astype(INT64) - x_zero_point, shift.astype(INT64)
    if multiplier.dtype != INT16:
        right = np.maximum(right, 31)
        centered = np.asarray(centered << (right - shift + left_shift)).astype(INT32)
    total = centered * multiplier.astype(INT64) + (1 << (right - 1))
    if multiplier.dtype != INT16 and rounding == "double":
        total += np.where(centered < 0, -1, 1) * ((right > 31) << 30)
    result = np.clip((total >> right) + y_zero_point, *integer_range(y_zero_point.dtype))
    return np.asarray(result).astype(y_zero_point.dtype)


def write_shift(b: Builder, x: Value, power: Value | int) -> Value:
    """`x >> n` for a `power` of 2^n. ONNX shifts no signed integers, and `div` truncates."""
    return b.div(b.sub(x, b.binary(MOD, x, power)), power)


def _decompose_rescale(
    b: Builder, x: Value, x_zero_point: Value, multiplier: Value, shift: Value, zero_point: Value,
    *, rounding: str, left_shift: int, scales: Scales | None,
) -> Value | None:  # fmt: skip
    if shift.constant is None:
        return None
    shifts = right = np.asarray(shift.constant, INT64)
    lifted = b.sub(b.cast(x, INT64), b.cast(x_zero_point, INT64))
    if multiplier.dtype != INT16:
        right = np.maximum(shifts, 31)
        lifted = b.mul(lifted, b.constant(1 << np.minimum(right - shifts + left_shift, 32)))
        lifted = b.cast(b.cast(lifted, INT32), INT64)
    total = b.add(b.mul(lifted, b.cast(multiplier, INT64)), b.constant(1 << (right - 1)))
    if multiplier.dtype != INT16 and rounding == "double":
        nudge = (right > 31) << 30
        total = b.add(total, b.where(b.less(lifted, 0), b.constant(-nudge), b.constant(nudge)))
    result = b.add(write_shift(b, total, b.constant(1 << right)), b.cast(zero_point, INT64))
    return b.cast(b.clamp(result, *integer_range(zero_point.dtype)), zero_point.dtype)


# Never folded, so that a back end still finds the codes of a constant operand.
RESCALE = Primitive(
    "rescale",
    _rescale_type,
    rescale,
    foldable=False,
    decompose=_decompose_rescale,
    traits=Trait.ELEMENTWISE | Trait.CONVERTS,
    accuracy=Accuracy.EXACT,
    meaning="`((x - x_zero_point) << left_shift) * multiplier / 2 ** shift`, rounded as `rounding`"
    " says, plus `y_zero_point`, and saturated. A shift below 31 is first made up by shifting `x`"
    " further left, which wraps in 32 bits. An int16 multiplier is for sums, which may be int64:"
    " nothing is shifted left, and it rounds once.",
)


@dataclass(frozen=True)
class Builtin:
    """The operators of TFLite whose results a table holds. No result depends on it."""

    name: str
    x_scale: float
    x_zero_point: int
    y_scale: float
    y_zero_point: int
    gain: float = 1
    """The slope of a leaky_relu, or the signed scale of a line's weight of 127."""
    bias: int = 0
    low: int = -128
    high: int = 127

    def __str__(self) -> str:
        return self.name


def _table_type(x: Value, entries: Value, *, builtin: Builtin | None = None) -> TensorType:
    check_dtype(x, [INT8, INT16], "the input")
    if x.dtype == INT8 and shapes_conflict(entries.shape, (256,)):
        raise ModelError(f"a table has 256 entries, not {entries.type}")
    fits = entries.dtype == INT16 and entries.shape in [(size,) for size in TABLE_SIZES]
    if x.dtype == INT16 and not fits:
        raise ModelError(f"a table of int16 has 2^n + 1 such entries, not {entries.type}")
    return TensorType(entries.dtype, x.shape)


def _decompose_table(
    b: Builder, x: Value, entries: Value, *, builtin: Builtin | None = None
) -> Value:
    places = b.sub(b.cast(x, INT32), integer_range(x.dtype)[0])
    if x.dtype == INT8 or (run := 2**16 // (entries.size(0) - 1)) == 1:
        return b.gather(entries, places, 0)
    index = b.div(places, run)
    first, second = (b.cast(b.gather(entries, n, 0), INT32) for n in (index, b.add(index, 1)))
    rise = b.mul(b.sub(second, first), b.sub(places, b.mul(index, run)))
    # From below 0 a division would round the other way.
    total = b.add(b.add(b.mul(first, run), rise), 2**15 * run + run // 2)
    return b.cast(b.sub(b.div(total, run), 2**15), INT16)


TABLE = Primitive(
    "table",
    _table_type,
    by_decomposition(_decompose_table),
    decompose=_decompose_table,
    traits=Trait.ANY_ORDER,
    accuracy=Accuracy.EXACT,
    meaning="`entries[x + 128]` for int8. For int16, from 513 to 65,537 entries lie evenly from"
    " -32,768 to 32,768, and the result is interpolated, with ties up. `builtin` only says where"
    " the entries come from.",
)


def _quantize_away_type(
    x: Value, y_scale: Value, y_zero_point: Value, *, blocks: Blocks
) -> TensorType:
    check_dtype(x, [FLOAT32], "the input")
    check_dtype(y_zero_point, (*EIGHT_BIT, *SIXTEEN_BIT), "the zero point")
    return QUANTIZE.result_types(x, y_scale, y_zero_point, blocks=blocks, saturate=True)[0]


def _decompose_quantize_away(
    b: Builder, x: Value, scale: Value, zero_point: Value, *, blocks: Blocks
) -> Value:
    scaled = b.div(x, aligned(b, scale, x, blocks))
    sign = b.emit(SIGN, scaled)
    whole = b.mul(b.emit(FLOOR, b.add(b.mul(scaled, sign), _ALMOST_HALF)), sign)
    return b.quantize(whole, b.like(1, x), zero_point, blocks)


QUANTIZE_AWAY = Primitive(
    "quantize_away",
    _quantize_away_type,
    by_decomposition(_decompose_quantize_away),
    decompose=_decompose_quantize_away,
    traits=Trait.CONVERTS | Trait.ANY_ORDER,
    base=QUANTIZE,
    axes=("blocks",),
    accuracy=Accuracy.EXACT,
    meaning="`quantize` with ties away from zero, as TFLite rounds them.",
)
