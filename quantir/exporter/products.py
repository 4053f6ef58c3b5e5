"""Writes an integer product together with the scaling of its sums.

The exporter finds such products in the IR, and the quantizer makes them from float layers.
"""

from collections.abc import Iterable

import numpy as np

from quantir.exporter.node_writer import NodeWriter
from quantir.exporter.saturation import is_at_risk
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT8, UINT8
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    operation,
    rule,
)
from quantir.runtime.ir.types import Shape, TensorType, static_shape
from quantir.runtime.passes.qdq.quantized import made_with
from quantir.runtime.passes.qdq.requantizing import is_ordinary_scale
from quantir.runtime.primitives.quantized.quantization import write_dequantize, write_quantize
from quantir.runtime.primitives.quantized.scale_layouts import alike, simplest, varying_axes

# The types of input, weight and output for which runtimes have the QLinear operators.
_QLINEAR_TYPES = ((UINT8, UINT8, UINT8), (UINT8, INT8, UINT8), (INT8, INT8, INT8))
_SUMS = operation([p.CONV_INTEGER, p.MATMUL_INTEGER]).named("sums").shared()


def parameters_of(w: NodeWriter, codes: Value) -> tuple[Value, Value] | None:
    """The constant scale and the zero point that codes were made with, if one pair serves all."""
    found = made_with(codes, w.uses)
    usable = found and not found.blocks and is_ordinary_scale(found.scale)
    return (found.scale, found.zero_point) if found and usable else None


def _fits(product: Op, x_scale: Value, w_scale: Value) -> bool:
    """Whether there is one scale for the input, and at most one for each output channel."""
    sums, weights = product.output, product["w"]
    if None in (sums.shape, x_scale.shape, w_scale.shape) or weights.dtype not in EIGHT_BIT:
        return False
    channel = 1 - sums.rank if product.primitive is p.CONV_INTEGER else -1
    if varying_axes(x_scale) or max(x_scale.rank, w_scale.rank) > sums.rank:
        return False
    axes = varying_axes(w_scale)
    return not axes or (axes == {channel} and sums.dim(channel) != 1)


def with_zeros(w: NodeWriter, x: Value, count: int) -> Value:
    """`x` with longer rows, for a weight that is filled up to whole blocks."""
    if not count:
        return x
    if x.shape is None:
        return w.nodes("Pad", x, w.sizes([0, count]), None, w.sizes([-1]), types=[x.type])[0]
    amounts = w.sizes([0] * (2 * x.rank - 1) + [count])
    return w.emit(p.PAD, x, amounts, w.like(0, x), mode=p.PadMode.CONSTANT)


def write_in_floats(w: NodeWriter, product: Op, x_scale: Value, w_scale: Value) -> Value:
    """The float operator on dequantized operands."""
    x, x_zero, weights, w_zero, *biases = product.inputs
    w.origin = product.origin
    x_scale, w_scale = w.reshape(x_scale, []), simplest(w, w.flatten(w_scale))
    real, bias = write_dequantize(w, x, x_scale, x_zero), None
    if biases:
        units, codes = w.mul(x_scale, w_scale), biases[0]
        if units.shape != () and static_shape(codes.shape) != units.shape:
            codes = w.broadcast(codes, w.shape(units))
        bias = write_dequantize(w, codes, units, w.like(0, codes))
    if product.primitive is p.MATMUL_INTEGER:
        return w.add(w.matmul(real, write_dequantize(w, weights, w_scale, w_zero)), bias)
    filters = w.dequantize(weights, w_scale, w_zero, ((0, 1),))
    return w.emit(p.CONV, real, filters, bias, **product.attributes)


@rule(p.REQUANTIZE(_SUMS))
def qdq_product(w: NodeWriter, match: Match) -> Value | None:
    """A requantized product, as Conv, Gemm or MatMul between Dequantize- and QuantizeLinear."""
    product, (_, x_scale, w_scale, *output) = match.op("sums"), match.root.inputs
    if not _fits(product, x_scale, w_scale):
        return None
    return write_quantize(w, write_in_floats(w, product, x_scale, w_scale), *output)


def _splits(w: NodeWriter, product: Op, factor: Value) -> list[tuple[Value, ...]]:
    """The ways to take a factor for the input's scale times the weight's."""
    if scales := w.uses.made_by(factor, p.MUL):  # the input's is the dynamic one
        return sorted([scales.inputs, scales.inputs[::-1]], key=lambda s: s[0].constant is not None)
    if known := parameters_of(w, product["x"]):  # two constants, which were folded
        return [(known[0], w.div(factor, known[0]))]
    return [(w.like(1, factor), factor)]


@rule(p.MUL(p.CAST(p.ADD(_SUMS, "bias") | _SUMS, dtype=FLOAT32), "factor"))
def scaled_product(w: NodeWriter, match: Match) -> Value | None:
    """The same for sums that are cast to floats and scaled, as dynamic quantization leaves them.

    A bias is then quantized at run time.
    """
    product, factor, bias = match.op("sums"), match["factor"], match.values.get("bias")
    for split in _splits(w, product, factor):
        if _fits(product, *split):
            real = write_in_floats(w, product, *split)
            return w.add(real, bias and w.mul(w.cast(bias, FLOAT32), factor))
    return None


@rule(p.REQUANTIZE(_SUMS))
def qlinear_product(w: NodeWriter, match: Match) -> Value | None:
    """A requantized product, as QLinearConv or QLinearMatMul."""
    product, (_, x_scale, w_scale, *output) = match.op("sums"), match.root.inputs
    if not _fits(product, x_scale, w_scale):
        return None
    if product.primitive is p.CONV_INTEGER and varying_axes(w_scale):
        layers = (op["w"].shape or () for op in w.graph.ops if op.primitive is p.CONV_INTEGER)
        zeros = product["w_zero_point"].constant  # ConvInteger runs only if they are all equal
        if misread_by_openvino(layers) and zeros is not None and not np.ptp(zeros):
            return None
    elif is_at_risk(product["w"], product):  # OpenVINO makes signed activations unsigned
        return None
    return write_qlinear(w, product, x_scale, w_scale, *output)


def misread_by_openvino(filters: Iterable[Shape]) -> bool:
    """It lays QLinearConv's scales along the inputs, and refuses a graph only if some misfit."""
    return all(shape[:1] in (shape[1:2], (1,)) for shape in filters)


def write_qlinear(
    w: NodeWriter, product: Op, x_scale: Value, w_scale: Value, scale: Value, zero_point: Value
) -> Value | None:
    """None if no standard operator takes these types, or this bias."""
    types = [TensorType(zero_point.dtype, product.output.shape)]
    x, x_zero, weights, w_zero, *bias = product.inputs
    if (x.dtype, weights.dtype, zero_point.dtype) not in _QLINEAR_TYPES:
        return None
    if varying_axes(x_zero, scale, zero_point) or varying_axes(w_zero) - {-1}:
        return None
    w.origin = product.origin
    x_scale, x_zero, *output = (w.reshape(v, []) for v in (x_scale, x_zero, scale, zero_point))
    w_scale, w_zero = alike(w, *(simplest(w, w.flatten(v)) for v in (w_scale, w_zero)))
    operands = (x, x_scale, x_zero, weights, w_scale, w_zero, *output, *bias)
    if product.primitive is p.CONV_INTEGER:
        window, group = product.attributes["window"], product.attributes["group"]
        attributes = window.onnx_attributes()
        return w.nodes("QLinearConv", *operands, types=types, group=group, **attributes)[0]
    if bias or (weights.rank > 2 and w_scale.shape != ()):
        return None
    return w.nodes("QLinearMatMul", *operands, types=types)[0]
