"""Quotients and comparisons of two tensors of codes, in int32."""

import numpy as np

from quantir.lowering.rescaler import Codes, Rescaler, quantized, real
from quantir.lowering.rows import centered_codes
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, NoMatchError, operation, rule, scalar
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.primitives.fixed_point.rows import ONE

_DIGIT = 2**9  # with a quotient of 2^21 sixteenths of a step, which saturates, that makes 2^30
_RATIOS = 2.0 ** np.arange(15)  # codes times these fit int32, and float32 rounds them alike


@rule(quantized(p.DIV(real("a"), real("b") | p.ADD(real("b"), scalar("nudge")).shared())))
def divide(r: Rescaler, b: Rewriter, match: Match) -> Value | None:
    """Long division, to a sixteenth of the result's step. A reciprocal would need a range.

    A nudge is too small to change any divisor but 0. It makes 0 of 0 / 0, which is otherwise NaN
    and gets the lowest code.
    """
    b.origin, y = match.op("y").origin, Codes.of(b, match.root, "y")
    first, second = (Codes.of(b, match.op(name)) for name in "ab")
    for each in (first, second, y):
        each.require_one_scale()
    dividend, divisor = centered_codes(b, first), centered_codes(b, second)
    if "nudge" in match.values:
        largest = min(second.scale / 2**26, first.scale / y.scale / 2**17)
        if not 0 < (match["nudge"].scalar() or 0) <= largest:
            return None
        sign = b.clamp(dividend, -1, 1)
    else:
        sign = b.clamp(b.sub(b.mul(dividend, 2), 1), -1, 1)
    is_zero = b.cast(b.equal(divisor, 0), INT32)
    infinity = b.mul(b.mul(sign, ONE), is_zero)
    divisor = b.add(divisor, is_zero)

    # The lift fills int32, unless infinity would then be too small to saturate.
    unit = first.scale / second.scale
    lift = int(np.clip(2**12 * unit / y.scale, 1, 2**14 if first.is_wide else 2**22))
    rest, unit = b.mul(dividend, lift), unit / lift
    quotient = digit = b.div(rest, divisor)
    while unit > y.scale / 16:
        rest, unit = b.mul(b.sub(rest, b.mul(digit, divisor)), _DIGIT), unit / _DIGIT
        digit, most = b.div(rest, divisor), ONE // _DIGIT - 1
        quotient = b.add(b.mul(b.clamp(quotient, -most, most), _DIGIT), digit)
    if unit * ONE < y.span * y.scale:
        raise NoMatchError("its result's scale is far too coarse for any quotient of its operands")
    return r.from_fixed_point(b, b.add(quotient, infinity), unit, y)


@rule(operation([p.EQUAL, p.LESS, p.LESS_EQUAL], real("a"), real("b")))
def compare(b: Rewriter, match: Match) -> Value | None:
    if match.root.inputs[0].dtype != FLOAT32:
        return None
    sides = [Codes.of(b, b.uses.producers[x]) for x in match.root.inputs]
    ratios = [x.scale / np.minimum(*(each.scale for each in sides)) for x in sides]
    if not all(np.isin(ratio, _RATIOS).all() for ratio in ratios):
        raise NoMatchError("it compares two tensors whose scales differ")
    numbers = [centered_codes(b, x) for x in sides]
    for place, ratio in enumerate(ratios):
        if np.any(ratio > 1):
            numbers[place] = b.mul(numbers[place], b.constant(ratio, INT32))
    return b.emit(match.root.primitive, *numbers)
