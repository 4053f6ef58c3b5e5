"""Activation functions, with Clip and the softmax family."""

import math
from collections.abc import Callable
from functools import partial

from quantir.op_converters.registry import Node, converter
from quantir.op_converters.shared.axes import along_flattened
from quantir.op_converters.shared.precision import is_whole, rounded_once, widen
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import is_integer
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import check_broadcasts_to

_FLOAT32_MAX = 3.4028234663852886e38


@converter("Relu", versions=(6, 13, 14))
def relu(b: Builder, x: Value, /) -> Value:
    return b.clamp(x, 0)


@converter("Sigmoid", versions=(6, 13))
def sigmoid(b: Builder, x: Value, /) -> Value:
    return b.emit(p.SIGMOID, x)


@converter("Tanh", versions=(6, 13))
def tanh(b: Builder, x: Value, /) -> Value:
    return b.emit(p.TANH, x)


@converter("LeakyRelu", versions=(6, 16))
@rounded_once
def leaky_relu(b: Builder, x: Value, /, *, alpha: float = 0.01) -> Value:
    return b.where(b.less(x, 0), b.mul(x, alpha), x)


@converter("Gelu", versions=(20,))
@rounded_once
def gelu(b: Builder, x: Value, /, *, approximate: str = "none") -> Value:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        curve = b.emit(p.TANH, b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * slope), slope)))
    else:
        curve = b.emit(p.ERF, b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


@converter("PRelu", versions=(7, 9, 16))
def prelu(b: Builder, x: Value, slope: Value, /) -> Value:
    check_broadcasts_to(slope.shape, x.shape, "the slope")
    return b.where(b.less(x, 0), b.mul(x, slope), x)


@converter("ThresholdedRelu", versions=(10, 22))
@rounded_once
def thresholded_relu(b: Builder, x: Value, /, *, alpha: float = 1.0) -> Value:
    return b.where(b.less(alpha, x), x, 0)


@converter("Elu", versions=(6, 22))
@rounded_once
def elu(b: Builder, x: Value, /, *, alpha: float = 1.0) -> Value:
    return b.where(b.less(x, 0), b.mul(b.emit(p.EXPM1, x), alpha), x)


@converter("Selu", versions=(6, 22))
@rounded_once
def selu(
    b: Builder, x: Value, /, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return b.mul(elu(b, x, alpha=alpha), gamma)


@converter("Celu", versions=(12, 28))
@rounded_once
def celu(b: Builder, x: Value, /, *, alpha: float = 1.0) -> Value:
    return b.add(b.clamp(x, 0), b.clamp(b.mul(b.emit(p.EXPM1, b.div(x, alpha)), alpha), None, 0))


@converter("HardSigmoid", versions=(6, 22))
@rounded_once
def hard_sigmoid(b: Builder, x: Value, /, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return b.clamp(b.add(b.mul(x, alpha), beta), 0, 1)


@converter("HardSwish", versions=(14, 22))
@rounded_once
def hard_swish(b: Builder, x: Value, /) -> Value:
    return b.mul(x, hard_sigmoid(b, x, alpha=1 / 6))


@converter("Softplus", versions=(1, 22))
@rounded_once
def softplus(b: Builder, x: Value, /) -> Value:
    """Not `log(exp(x) + 1)` as it stands, which overflows from 89 on."""
    tail = b.emit(p.EXP, b.emit(p.NEG, b.emit(p.ABS, x)))
    return b.add(b.clamp(x, 0), b.emit(p.LOG1P, tail))


@converter("Softsign", versions=(1, 22))
@rounded_once
def softsign(b: Builder, x: Value, /) -> Value:
    return b.div(x, b.add(b.emit(p.ABS, x), 1))


@converter("Mish", versions=(18, 22))
@rounded_once
def mish(b: Builder, x: Value, /) -> Value:
    return b.mul(x, b.emit(p.TANH, softplus(b, x)))


@converter("Swish", versions=(24,))
@rounded_once
def swish(b: Builder, x: Value, /, *, alpha: float = 1.0) -> Value:
    return b.mul(x, b.emit(p.SIGMOID, x if alpha == 1 else b.mul(x, alpha)))


@converter("SwiGLU", versions=(28,))
@rounded_once
def swiglu(b: Builder, gate: Value, x: Value, /, *, alpha: float = 1.0) -> Value:
    return b.mul(swish(b, gate, alpha=alpha), x)


@converter("Shrink", versions=(9,))
def shrink(b: Builder, x: Value, /, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = widen(b, x)
    exact = is_integer(x.dtype) and is_whole(bias)
    term, shift = (x, b.constant(int(bias), x.dtype)) if exact else (real, b.like(bias, real))
    upper = b.where(b.less(lambd, real), b.sub(term, shift), 0)
    return b.cast(b.where(b.less(real, -lambd), b.add(term, shift), upper), x.dtype)


@converter("Clip", versions=(6,))
def clip_by_attributes(
    b: Builder, x: Value, /, *, min: float = -_FLOAT32_MAX, max: float = _FLOAT32_MAX
) -> Value:
    return b.clamp(x, min, max)


@converter("Clip", versions=(11, 12, 13))
def clip(b: Builder, x: Value, low: Value | None = None, high: Value | None = None, /) -> Value:
    """An absent bound is no bound, so infinity passes it, as in PyTorch."""
    return b.clamp(x, low and b.scalar(low, "min"), high and b.scalar(high, "max"))


def _hardmax(b: Builder, x: Value, axis: int) -> Value:
    # An empty axis has no maximum to point at. A spare one is appended, and dropped if it wins.
    spare = b.concat([x, b.reduce(x, p.Reduction.MAX, [axis], keepdims=True)], axis)
    first = b.emit(p.ARG_EXTREME, spare, axis=axis, largest=True, last=False, keepdims=True)
    first = b.slice(first, axis, 0, b.dim(x, axis))
    zeros, ones = b.broadcast(b.like(0, x), b.shape(x)), b.broadcast(b.like(1, x), b.shape(first))
    return b.emit(p.SCATTER_ELEMENTS, zeros, first, ones, axis=axis, combine=p.Combine.NONE)


def _register_softmax(op_type: str, function: Callable[[Builder, Value, int], Value]) -> None:
    @converter(op_type, versions=(1, 11, 13))
    def convert(b: Builder, x: Value, /, *, node: Node, axis: int | None = None) -> Value:
        if node.version >= 13:
            return function(b, x, -1 if axis is None else axis)
        return along_flattened(b, x, 1 if axis is None else axis, partial(function, b))


_register_softmax("Softmax", lambda b, x, axis: b.emit(p.SOFTMAX, x, axis=axis, log=False))
_register_softmax("LogSoftmax", lambda b, x, axis: b.emit(p.SOFTMAX, x, axis=axis, log=True))
_register_softmax("Hardmax", _hardmax)
