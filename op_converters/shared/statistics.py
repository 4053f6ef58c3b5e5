"""The norms, means and variances that normalizations, pools and reductions take."""

from collections.abc import Callable, Iterable

from quantir.op_converters.shared.precision import widen
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import is_integer
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints, check_broadcasts_to
from quantir.runtime.primitives import Reduction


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


def moments(b: Builder, x: Value, axes: Ints, keepdims: bool) -> tuple[Value, Value]:
    mean = b.reduce(x, Reduction.MEAN, axes, keepdims=True)
    centered = b.sub(x, mean)
    variance = b.reduce(b.mul(centered, centered), Reduction.MEAN, axes, keepdims=keepdims)
    return mean if keepdims else b.squeeze(mean, axes), variance


def normalized(b: Builder, x: Value, axes: Iterable[int], epsilon: float, center: bool) -> Value:
    return b.emit(p.NORMALIZE, x, axes=tuple(axes), epsilon=epsilon, center=center)


def affine(b: Builder, x: Value, scale: Value, bias: Value | None) -> Value:
    for parameter in filter(None, (scale, bias)):
        check_broadcasts_to(parameter.shape, x.shape, parameter.label)
    return b.add(b.mul(x, b.cast(scale, x.dtype)), bias and b.cast(bias, x.dtype))
