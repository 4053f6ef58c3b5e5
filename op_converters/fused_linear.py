"""Products and activations that ONNX Runtime's optimizers fuse into one node."""

from collections.abc import Callable

from quantir.op_converters import activations
from quantir.op_converters.linear import conv, gemm, scaled
from quantir.op_converters.precision import rounded_once
from quantir.op_converters.registry import MICROSOFT, Floats, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT_TYPES
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import Ints, check_broadcasts_to


@converter("Gelu", versions=(1,), domain=MICROSOFT)
def exact_gelu(b: Builder, x: Value, /) -> Value:
    return activations.gelu(b, x)


@converter("BiasGelu", versions=(1,), domain=MICROSOFT)
@rounded_once
def bias_gelu(b: Builder, x: Value, bias: Value, /) -> Value:
    return activations.gelu(b, b.add(x, bias))


@converter("FastGelu", versions=(1,), domain=MICROSOFT)
@rounded_once
def fast_gelu(b: Builder, x: Value, bias: Value | None = None, /) -> Value:
    return activations.gelu(b, b.add(x, bias), approximate="tanh")


@converter("QuickGelu", versions=(1,), domain=MICROSOFT)
def quick_gelu(b: Builder, x: Value, /, *, alpha: float = 1.702) -> Value:
    return activations.swish(b, x, alpha=alpha)


# Each activation, with the names of its parameters in the order of FusedConv's activation_params.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "": (lambda b, x: x, ()),
    "Celu": (activations.celu, ("alpha",)),
    "Clip": (Builder.clamp, ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (activations.parametric_softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (activations.scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda b, x: b.emit(p.SIGMOID, x), ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda b, x: b.emit(p.TANH, x), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def _activated(
    b: Builder, x: Value, activation: str, parameters: Floats | dict[str, float | None]
) -> Value:
    check_choice("activation", activation, list(_ACTIVATIONS))
    function, names = _ACTIVATIONS[activation]
    given = (
        parameters if isinstance(parameters, dict) else dict(zip(names, parameters, strict=False))
    )
    if any(given.get(name) is None for name in names):
        raise ModelError(f"activation='{activation}' needs its {' and '.join(names)}")
    return function(b, x, **{name: given[name] for name in names})


@converter("FusedConv", versions=(1,), domain=MICROSOFT)
@rounded_once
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
@rounded_once
def fused_gemm(
    b: Builder, left: Value, right: Value, bias: Value | None = None, /, *, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None,
    activation_gamma: float | None = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0,
) -> Value:  # fmt: skip
    y = gemm(b, left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(b, y, activation, parameters)


def _arranged(b: Builder, x: Value, transposed: int, batch_transposed: int) -> Value:
    if batch_transposed:  # the rows come before the batch axes
        x = b.move_axis(x, 0, -2)
    return b.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@converter("FusedMatMul", versions=(1,), domain=MICROSOFT)
@rounded_once
def fused_matmul(
    b: Builder, left: Value, right: Value, /, *, alpha: float = 1.0, transA: int = 0,
    transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> Value:  # fmt: skip
    check_dtype(left, FLOAT_TYPES, left.label)
    left, right = _arranged(b, left, transA, transBatchA), _arranged(b, right, transB, transBatchB)
    return scaled(b, b.matmul(left, right), alpha)
