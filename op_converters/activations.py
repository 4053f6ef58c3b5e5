"""Activation functions."""

import math

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value


@converter("Relu", versions=(6, 13, 14))
def relu(b: Builder, x: Value, /) -> Value:
    return b.clamp(x, 0)


@converter("LeakyRelu", versions=(6, 16))
def leaky_relu(b: Builder, x: Value, /, *, alpha: float = 0.01) -> Value:
    return b.where(b.less(x, 0), b.mul(x, alpha), x)


@converter("Gelu", versions=(20,))
def gelu(b: Builder, x: Value, /, *, approximate: str = "none") -> Value:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        curve = b.emit(p.TANH, b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715 * slope), slope)))
    else:
        curve = b.emit(p.ERF, b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))
