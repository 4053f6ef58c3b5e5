"""Writes several operations as the one operator that a compiler expects in their place."""

import numpy as np

from quantir.exporter.lowering import Lowering, Pattern
from quantir.exporter.products import parameters_of, qdq_product, qlinear_product, scaled_product
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT32, UINT8, is_integer
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import static_shape
from quantir.runtime.primitives.casting import write_elements
from quantir.runtime.primitives.quantization import dequantize, quantize
from quantir.runtime.primitives.special import rational_sigmoid


def _float_scalar(value: Value) -> float | None:
    number = value.scalar() if value.shape == () and value.dtype == FLOAT32 else None
    return None if number is None or np.isnan(number) else number


def _relu(w: Lowering, op: Op) -> Value | None:
    x, low = op.inputs
    return w.node("Relu", x) if _float_scalar(low) == 0 else None


def _clip(w: Lowering, op: Op) -> Value | None:
    lower, high = w.made_by(op.inputs[0], p.MAX), op.inputs[1]
    if lower is None or None in (_float_scalar(lower.inputs[1]), _float_scalar(high)):
        return None
    return w.node("Clip", *lower.inputs, high)


def _leaky_relu(w: Lowering, op: Op) -> Value | None:
    negative, scaled, x = op.inputs
    test, product = w.made_by(negative, p.LESS), w.made_by(scaled, p.MUL)
    if not (test and product and test.inputs[0] is x is product.inputs[0]):
        return None
    alpha = _float_scalar(product.inputs[1])
    if alpha is None or _float_scalar(test.inputs[1]) != 0:
        return None
    return w.node("LeakyRelu", x, alpha=alpha)


def _gemm(w: Lowering, op: Op) -> Value | None:
    product, bias = w.made_by(op.inputs[0], p.MATMUL), op.inputs[1]
    if product is None or bias.dtype != FLOAT32:
        return None
    if any(len(operand.shape or ()) != 2 for operand in product.inputs):
        return None
    if static_shape(bias.shape) != (product.output.dim(1),):
        return None
    w.origin = product.origin
    return w.node("Gemm", *product.inputs, bias)


def _layer_normalization(w: Lowering, op: Op) -> Value | None:
    """Reached from the multiplication by the gain, and again from the addition of a bias."""
    scaling = op if op.primitive is p.MUL else w.made_by(op.inputs[0], p.MUL)
    norm = scaling and w.made_by(scaling.inputs[0], p.NORMALIZE)
    if not (scaling and norm and norm.attributes["center"]):
        return None
    x, axes = norm.inputs[0], norm.attributes["axes"]
    if x.shape is None or x.dtype != FLOAT32 or not axes:
        return None
    if sorted(axis % x.rank for axis in axes) != list(range(x.rank - len(axes), x.rank)):
        return None
    affine = [scaling.inputs[1], *([] if op is scaling else op.inputs[1:])]
    if any(static_shape(value.shape) != x.shape[-len(axes) :] for value in affine):
        return None
    epsilon = float(norm.attributes["epsilon"])
    return w.node("LayerNormalization", x, *affine, axis=-len(axes), epsilon=epsilon)


def _transposed_weight(w: Lowering, op: Op) -> Value | None:
    """Stores the codes transposed, so that DequantizeLinear feeds its operator directly."""
    weight = w.made_by(op.inputs[0], p.DEQUANTIZE)
    if weight is None or weight.inputs[0].constant is None:
        return None
    (codes, scale, zero_point), perm = weight.inputs, op.attributes["perm"]
    blocks = tuple((perm.index(a % codes.rank), size) for a, size in weight.attributes["blocks"])
    return w.dequantize(w.transpose(codes, perm), scale, zero_point, blocks)


def _unpacked_codes(w: Lowering, op: Op) -> Value | None:
    """Codes that are unpacked at run time stay in 8 bits: few runtimes cast to narrower types."""
    codes, scale, zero_point = op.inputs
    unpack = w.made_by(codes, p.UNPACK)
    if unpack is None or not is_integer(codes.dtype):
        return None
    wide = write_elements(w, unpack.inputs[0], **unpack.attributes)
    packed = w.made_by(zero_point, p.UNPACK)
    offset = write_elements(w, packed.inputs[0], **packed.attributes) if packed else zero_point
    return w.dequantize(wide, scale, w.cast(offset, wide.dtype), op.attributes["blocks"])


def _pooled_codes(w: Lowering, op: Op) -> Value | None:
    """In a QDQ model MaxPool is a float operator too. The codes come out the same."""
    codes = op.inputs[0]
    if codes.dtype not in EIGHT_BIT or (parameters := parameters_of(w, codes)) is None:
        return None
    pooled = w.emit(p.MAX_POOL, w.dequantize(codes, *parameters), **op.attributes)
    return w.quantize(pooled, *parameters)


def _sigmoid_table(w: Lowering, op: Op) -> Value | None:
    """QLinearSigmoid, as a Gather from its 256 results. A negative code counts from the end."""
    sigmoid = w.made_by(op.inputs[0], p.RATIONAL_SIGMOID)
    source = sigmoid and w.made_by(sigmoid.inputs[0], p.DEQUANTIZE)
    if not source or source.inputs[0].dtype not in EIGHT_BIT or source.output.dtype != FLOAT32:
        return None
    codes, parameters = source.inputs[0], (*source.inputs[1:], *op.inputs[1:])
    arrays = [v.constant for v in parameters if v.constant is not None and v.shape == ()]
    if len(arrays) < len(parameters):
        return None
    with np.errstate(all="ignore"):
        real = dequantize(np.arange(256, dtype=UINT8).view(codes.dtype), *arrays[:2])
        table = quantize(rational_sigmoid(real), *arrays[2:], saturate=op.attributes["saturate"])
    return w.gather(w.constant(table), w.cast(codes, INT32), 0)


_COMMON: dict[Primitive, list[Pattern]] = {
    p.ADD: [_gemm, _layer_normalization],
    p.DEQUANTIZE: [_unpacked_codes],
    p.MAX: [_relu],
    p.MIN: [_clip],
    p.MUL: [_layer_normalization],
    p.TRANSPOSE: [_transposed_weight],
    p.WHERE: [_leaky_relu],
}

PATTERNS: dict[str, dict[Primitive, list[Pattern]]] = {
    "qdq": {
        **_COMMON,
        p.MAX_POOL: [_pooled_codes],
        p.MUL: [_layer_normalization, scaled_product],
        p.REQUANTIZE: [qdq_product],
    },
    "integer": {**_COMMON, p.QUANTIZE: [_sigmoid_table], p.REQUANTIZE: [qlinear_product]},
}
"""For each form, the patterns that end in a primitive."""
