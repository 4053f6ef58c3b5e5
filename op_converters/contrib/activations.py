"""ONNX Runtime's variants of GELU."""

from quantir.op_converters.registry import MICROSOFT, converter
from quantir.op_converters.shared.precision import rounded_once
from quantir.op_converters.standard.activations import gelu, swish
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value


@converter("Gelu", versions=(1,), domain=MICROSOFT)
def exact_gelu(b: Builder, x: Value, /) -> Value:
    return gelu(b, x)


@converter("BiasGelu", versions=(1,), domain=MICROSOFT)
@rounded_once
def bias_gelu(b: Builder, x: Value, bias: Value, /) -> Value:
    return gelu(b, b.add(x, bias))


@converter("FastGelu", versions=(1,), domain=MICROSOFT)
@rounded_once
def fast_gelu(b: Builder, x: Value, bias: Value | None = None, /) -> Value:
    return gelu(b, b.add(x, bias), approximate="tanh")


@converter("QuickGelu", versions=(1,), domain=MICROSOFT)
def quick_gelu(b: Builder, x: Value, /, *, alpha: float = 1.702) -> Value:
    return swish(b, x, alpha=alpha)
