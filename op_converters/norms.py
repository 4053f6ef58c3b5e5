"""Sums of powers, which normalizations, pools and reductions share."""

from collections.abc import Callable

from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, is_integer
from quantir.runtime.ir.graph import Value


def widen(b: Builder, x: Value) -> Value:
    """`x` as float32 or float64, so that a formula of several steps rounds to its type once."""
    return b.cast(x, FLOAT64 if x.dtype == FLOAT64 or is_integer(x.dtype) else FLOAT32)


def lp_norm(b: Builder, x: Value, order: int, total: Callable[[Value], Value]) -> Value:
    """The norm of the elements that `total` adds up."""
    if order < 1:
        raise ModelError(f"p={order} must be positive")
    wide = x if order == 1 and is_integer(x.dtype) else widen(b, x)
    if order == 1:
        return b.cast(total(b.emit(p.ABS, wide)), x.dtype)
    if order == 2:
        return b.cast(b.emit(p.SQRT, total(b.mul(wide, wide))), x.dtype)
    powers = b.binary(p.POW, b.emit(p.ABS, wide), order)
    return b.cast(b.binary(p.POW, total(powers), 1 / order), x.dtype)
