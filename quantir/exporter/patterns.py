"""Writes several operations as the one operator that a compiler expects in their place."""

import numpy as np

from quantir.exporter.node_writer import NodeWriter
from quantir.exporter.products import (
    parameters_of,
    qdq_product,
    qlinear_product,
    scaled_product,
    with_zeros,
)
from quantir.exporter.saturation import signed_convolution
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT32, is_integer
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import (
    Match,
    Pattern,
    constant,
    rule,
    scalar,
)
from quantir.runtime.ir.types import normalize_axes, static_shape
from quantir.runtime.passes.qdq.quantized import Quantized
from quantir.runtime.passes.qdq.stored import stored_array
from quantir.runtime.passes.tables import all_codes
from quantir.runtime.primitives.casting import write_elements

_LARGEST_SCALE = 1e28  # 65,535 steps of it, times 65,535, are still a float32


def _in_float32(pattern: Pattern) -> Pattern:
    return pattern.where(lambda match: match.root.output.dtype == FLOAT32, "it is not float32")


@rule(_in_float32(p.MAX("x", 0)))
def _relu(w: NodeWriter, match: Match) -> Value:
    return w.node("Relu", match["x"])


@rule(_in_float32(p.MIN(p.MAX("x", scalar("low")), scalar("high"))))
def _clip(w: NodeWriter, match: Match) -> Value:
    return w.node("Clip", match["x"], match["low"], match["high"])


@rule(_in_float32(p.WHERE(p.LESS("x", 0), p.MUL("x", scalar("alpha")), "x")))
def _leaky_relu(w: NodeWriter, match: Match) -> Value:
    return w.node("LeakyRelu", match["x"], alpha=match["alpha"].scalar())


@rule(_in_float32(p.ADD(p.MATMUL("x", "w").named("product"), "bias")))
def _gemm(w: NodeWriter, match: Match) -> Value | None:
    x, weights, bias, product = (match[name] for name in ("x", "w", "bias", "product"))
    if {len(v.shape or ()) for v in (x, weights)} != {2} or static_shape(bias.shape) != (
        product.dim(1),
    ):
        return None
    w.origin = match.op("product").origin
    return w.node("Gemm", x, weights, bias)


_SCALED = p.MUL(p.NORMALIZE("x", center=True).named("normalized"), "gain")


@rule(_in_float32(p.ADD(_SCALED, "bias") | _SCALED))
def _layer_normalization(w: NodeWriter, match: Match) -> Value | None:
    x, attributes = match["x"], match.op("normalized").attributes
    axes, affine = attributes["axes"], [match[n] for n in ("gain", "bias") if n in match.values]
    if x.shape is None or not axes:
        return None
    if sorted(axis % x.rank for axis in axes) != list(range(x.rank - len(axes), x.rank)):
        return None
    if any(static_shape(value.shape) != x.shape[-len(axes) :] for value in affine):
        return None
    epsilon = float(attributes["epsilon"])
    return w.node("LayerNormalization", x, *affine, axis=-len(axes), epsilon=epsilon)


@rule(p.TRANSPOSE(p.DEQUANTIZE(constant()).named("weight")))
def _transposed_weight(w: NodeWriter, match: Match) -> Value:
    """Stores the codes transposed, so that DequantizeLinear feeds its operator directly."""
    weight, perm = Quantized.of(match.op("weight"), "x"), match.root.attributes["perm"]
    blocks = tuple((perm.index(axis % len(perm)), size) for axis, size in weight.blocks)
    return w.dequantize(w.transpose(weight.codes, perm), weight.scale, weight.zero_point, blocks)


_WEIGHT = p.DEQUANTIZE(constant("codes"), constant(), constant()).named("weight")


@rule(p.MATMUL("x", _WEIGHT | p.TRANSPOSE(_WEIGHT, perm=(1, 0)).named("turned")))
def _whole_blocks(w: NodeWriter, match: Match) -> Value | None:
    """OpenVINO refuses a short last block."""
    codes, weight, depth = match["codes"], match.op("weight"), int("turned" in match.values)
    sizes = {axis % codes.rank: size for axis, size in weight.attributes["blocks"]}
    if codes.rank != 2 or not (missing := -codes.size(depth) % sizes.get(depth, 1)):
        return None
    pads = [(0, missing if axis == depth else 0) for axis in (0, 1)]
    longer = Value.of(np.pad(np.asarray(codes.constant), pads), codes.name)
    real = w.emit(p.DEQUANTIZE, longer, *weight.inputs[1:], **weight.attributes)
    return w.matmul(with_zeros(w, match["x"], missing), w.move_axis(real, depth, 0))


@rule(p.DEQUANTIZE(p.UNPACK().named("codes").shared(), "scale", "zero point"))
def _unpacked_codes(w: NodeWriter, match: Match) -> Value | None:
    """Codes that are unpacked at run time stay in 8 bits: few runtimes cast to narrower types."""

    def widened(codes: Value) -> Value:
        op = w.uses.made_by(codes, p.UNPACK)
        return write_elements(w, op["x"], **op.attributes) if op else codes

    if not is_integer(match["codes"].dtype):
        return None
    wide = widened(match["codes"])
    offset = w.cast(widened(match["zero point"]), wide.dtype)
    return w.dequantize(wide, match["scale"], offset, match.root.attributes["blocks"])


@rule(p.QUANTIZE("x", scalar("scale"), scalar("zero point")))
def _divided_first(w: NodeWriter, match: Match) -> Value | None:
    """OpenVINO overflows on the scale of a mask that holds the lowest float."""
    x, scale = match["x"], match["scale"]
    if x.dtype != scale.dtype or not float(scale.scalar() or 0) > _LARGEST_SCALE:
        return None
    operands = w.div(x, scale), w.like(1, scale), match["zero point"]
    return w.emit(p.QUANTIZE, *operands, **match.root.attributes)


@rule(p.QUANTIZE("x", constant(), constant()))
def _stored_codes(w: NodeWriter, match: Match) -> Value | None:
    """OpenVINO refuses a constant that is dequantized and quantized again."""
    real = stored_array(match["x"], w.uses)
    if real is None or match.root.output.dtype not in EIGHT_BIT:
        return None
    with np.errstate(all="ignore"):
        return Value.of(run_ops(match.ops, {match["x"]: real}))


@rule(p.MAX_POOL("codes"))
def _pooled_codes(w: NodeWriter, match: Match) -> Value | None:
    """In a QDQ model MaxPool is a float operator too. The codes come out the same."""
    codes = match["codes"]
    if codes.dtype not in EIGHT_BIT or (parameters := parameters_of(w, codes)) is None:
        return None
    pooled = w.emit(p.MAX_POOL, w.dequantize(codes, *parameters), **match.root.attributes)
    return w.quantize(pooled, *parameters)


_SIGMOID = p.RATIONAL_SIGMOID(p.DEQUANTIZE("codes", scalar(), scalar()).shared())


@rule(p.QUANTIZE(_SIGMOID, scalar(), scalar()))
def _sigmoid_table(w: NodeWriter, match: Match) -> Value | None:
    """QLinearSigmoid, as a Gather from its 256 results. A negative code counts from the end."""
    codes = match["codes"]
    if codes.dtype not in EIGHT_BIT:
        return None
    with np.errstate(all="ignore"):
        table = run_ops(match.ops, {codes: all_codes(codes.dtype)})
    return w.gather(w.constant(table), w.cast(codes, INT32), 0)


@rule(p.RESIZE("x", "target"))
def resize_along_all_axes(w: NodeWriter, match: Match) -> Value | None:
    """ONNX Runtime overlooks `axes` when it puts a quantized model's channels last."""
    x, target, how = match["x"], match["target"], match.root.attributes["how"]
    if x.shape is None or how.crops or how.keep_aspect_ratio_policy != "stretch":
        return None
    every, axes = tuple(range(x.rank)), normalize_axes(match.root.attributes["axes"], x.rank)
    if axes == every:
        return None
    kept = w.constant(np.ones(x.rank, FLOAT32)) if target.dtype == FLOAT32 else w.shape(x)
    places = [x.rank + axes.index(axis) if axis in axes else axis for axis in every]
    whole = w.gather(w.concat([kept, target], 0), w.sizes(places), 0)
    return w.emit(p.RESIZE, x, whole, axes=every, how=how)


COMMON = (
    *(_relu, _clip, _leaky_relu, _gemm, _layer_normalization),
    *(_transposed_weight, _unpacked_codes, _stored_codes, _divided_first, _whole_blocks),
    resize_along_all_axes,
)
PATTERNS = {
    "qdq": (*COMMON, signed_convolution, _pooled_codes, scaled_product, qdq_product),
    "integer": (*COMMON, signed_convolution, _sigmoid_table, qlinear_product),
}
"""The rules of each form."""
