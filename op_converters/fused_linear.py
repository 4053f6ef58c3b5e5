"""Products and activations that ONNX Runtime's optimizers fuse into one node."""

from collections.abc import Sequence

from quantir.op_converters.activations import gelu, leaky_relu
from quantir.op_converters.linear import conv, gemm, scaled
from quantir.op_converters.registry import MICROSOFT, Floats, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints, check_broadcasts_to


@converter("Gelu", versions=(1,), domain=MICROSOFT)
def exact_gelu(b: Builder, x: Value, /) -> Value:
    return gelu(b, x)


@converter("BiasGelu", versions=(1,), domain=MICROSOFT)
def bias_gelu(b: Builder, x: Value, bias: Value, /) -> Value:
    return gelu(b, b.add(x, bias))


@converter("FastGelu", versions=(1,), domain=MICROSOFT)
def fast_gelu(b: Builder, x: Value, bias: Value | None = None, /) -> Value:
    return gelu(b, b.add(x, bias), approximate="tanh")


@converter("QuickGelu", versions=(1,), domain=MICROSOFT)
def quick_gelu(b: Builder, x: Value, /, *, alpha: float = 1.702) -> Value:
    return b.mul(x, b.emit(p.SIGMOID, scaled(b, x, alpha)))


_PARAMETER_COUNTS = {
    "": 0, "Relu": 0, "Sigmoid": 0, "Tanh": 0, "LeakyRelu": 1, "Clip": 2, "HardSigmoid": 2,
}  # fmt: skip


def _activated(b: Builder, x: Value, activation: str, parameters: Sequence[float]) -> Value:
    check_choice("activation", activation, list(_PARAMETER_COUNTS))
    if len(parameters) < (count := _PARAMETER_COUNTS[activation]):
        raise ModelError(f"activation='{activation}' needs {count} parameters")
    match activation:
        case "Relu":
            return b.clamp(x, 0)
        case "Sigmoid":
            return b.emit(p.SIGMOID, x)
        case "Tanh":
            return b.emit(p.TANH, x)
        case "LeakyRelu":
            return leaky_relu(b, x, alpha=parameters[0])
        case "Clip":
            return b.clamp(x, parameters[0], parameters[1])
        case "HardSigmoid":
            return b.clamp(b.add(b.mul(x, parameters[0]), parameters[1]), 0, 1)
    return x


@converter("FusedConv", versions=(1,), domain=MICROSOFT)
def fused_conv(
    b: Builder, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None, /, *,
    activation: str = "", activation_params: Floats = (), auto_pad: str = "NOTSET",
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None,
    pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    y = conv(
        b, x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    if residual is not None:
        check_broadcasts_to(residual.shape, y.shape, "Z")
    return _activated(b, b.add(y, residual), activation, activation_params)


@converter("FusedGemm", versions=(1,), domain=MICROSOFT)
def fused_gemm(
    b: Builder, left: Value, right: Value, bias: Value | None = None, /, *, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None,
    alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0,
) -> Value:  # fmt: skip
    y = gemm(b, left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = [] if activation_alpha is None else [activation_alpha, activation_beta]
    return _activated(b, y, activation, [number for number in given if number is not None])


def _arranged(b: Builder, x: Value, transposed: int, batch_transposed: int) -> Value:
    if batch_transposed:  # the rows come before the batch axes
        x = b.move_axis(x, 0, -2)
    return b.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@converter("FusedMatMul", versions=(1,), domain=MICROSOFT)
def fused_matmul(
    b: Builder, left: Value, right: Value, /, *, alpha: float = 1.0, transA: int = 0,
    transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> Value:  # fmt: skip
    left, right = _arranged(b, left, transA, transBatchA), _arranged(b, right, transB, transBatchB)
    return scaled(b, b.matmul(left, right), alpha)
