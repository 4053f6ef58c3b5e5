"""Float32 division and square roots, from the reciprocals that are all that TOSA has.

A product with the reciprocal can be off by a last bit, which moves a code that lies at a tie. So
this is a long division with digits of 12 bits, whose products are exact. For the same reason it
does not matter whether a compiler fuses them with the additions.
"""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import stored
from quantir.tosa.operators import FLOAT32, each

_FAR = 2.0**64
_TINY = 2.0**-80  # below which a remainder may underflow
_DOUBT = 2.0**-20  # more than a product with the reciprocal can be off


@ir.rule(p.DIV("x", "divisor"))
def divide(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, divisor = match["x"], match["divisor"]
    if x.dtype != FLOAT32:
        return None
    if divisor.constant is not None and _has_exact_reciprocal(stored(divisor)):
        return b.mul(x, b.div(1, divisor))
    size, one = b.emit(p.ABS, divisor), b.like(1, x)  # so that no reciprocal leaves the range
    nearer = b.where(b.less(size, _FAR), one, 1 / _FAR)
    nearer = b.where(b.less(1 / _FAR, size), nearer, _FAR)
    if nearer.scalar() != 1:
        x, divisor = b.mul(x, nearer), b.mul(divisor, nearer)
    is_stored = divisor.constant is not None
    inverse = b.div(1, divisor) if is_stored else each(b, "reciprocal", divisor)
    high = _first_digit(b, divisor)
    low = b.sub(divisor, high)

    def remainder(dividend: ir.Value, digit: ir.Value) -> ir.Value:
        return b.sub(b.sub(dividend, b.mul(digit, high)), b.mul(digit, low))

    rough = b.mul(x, inverse)
    first = _first_digit(b, rough)
    rest = remainder(x, first)
    second = b.mul(rest, inverse)
    # These two are equal or neighbours, and the remainder tells which is nearer.
    short, long = (b.add(first, b.mul(second, 1 + sign * _DOUBT)) for sign in (-1, 1))
    missed = b.emit(p.ABS, remainder(rest, b.sub(short, first)))
    half_step = b.emit(p.ABS, b.mul(b.sub(long, short), b.mul(divisor, 0.5)))
    exact = b.where(b.less(half_step, missed), long, short)
    smaller = b.binary(p.MIN, b.emit(p.ABS, x), b.emit(p.ABS, exact))
    return b.where(b.less(_TINY, smaller), exact, rough)  # also for infinity and NaN


@ir.rule(p.SQRT("x"))
def square_root(b: ir.Builder, match: ir.Match) -> ir.Value:
    """One step of Newton's with an exact remainder, so that the root of a square is whole."""
    x, inverse = match["x"], each(b, "rsqrt", match["x"])
    rough = each(b, "reciprocal", inverse)
    high = _first_digit(b, rough)
    low = b.sub(rough, high)
    rest = b.sub(b.sub(x, b.mul(high, high)), b.mul(b.add(high, rough), low))
    is_usual = b.emit(p.AND, b.less(_TINY, x), b.less(x, 1 / _TINY))
    return b.where(is_usual, b.add(rough, b.mul(b.mul(rest, inverse), 0.5)), rough)


def _first_digit(b: ir.Builder, x: ir.Value) -> ir.Value:
    """`x` rounded to 12 bits, by Veltkamp's splitting."""
    lifted = b.add(b.mul(x, 2**12), x)
    return b.sub(lifted, b.sub(lifted, x))


def _has_exact_reciprocal(divisor: np.ndarray) -> bool:
    fraction, exponent = np.frexp(divisor)
    return bool(np.all((np.abs(fraction) == 0.5) & (np.abs(exponent) < 126)))
