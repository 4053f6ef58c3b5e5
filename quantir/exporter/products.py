"""Writes an integer product together with the scaling of its sums."""

from quantir.exporter.lowering import Lowering
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT8, UINT8
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.requantizing import is_ordinary_scale
from quantir.runtime.ir.types import static_shape
from quantir.runtime.primitives.layouts import alike, simplest, varying_axes
from quantir.runtime.primitives.quantization import write_dequantize, write_quantize

# The types of input, weight and output for which runtimes have the QLinear operators.
_QLINEAR_TYPES = ((UINT8, UINT8, UINT8), (UINT8, INT8, UINT8), (INT8, INT8, INT8))
_QUANTIZERS = (
    p.QUANTIZE, p.REQUANTIZE, p.QUANTIZED_ADD, p.QUANTIZED_MUL, p.QUANTIZED_MEAN,
    p.QUANTIZED_AVERAGE_POOL, p.QUANTIZED_SOFTMAX,
)  # fmt: skip
_MOVES = (p.RESHAPE, p.TRANSPOSE, p.SQUEEZE, p.UNSQUEEZE, p.MAX_POOL)


def parameters_of(w: Lowering, codes: Value) -> tuple[Value, Value] | None:
    """The constant scale and the zero point that codes were made with, if one pair serves all."""
    while move := w.made_by(codes, *_MOVES, shared=True):
        codes = move.inputs[0]
    if (op := w.made_by(codes, *_QUANTIZERS, shared=True)) is None:
        return None
    scale, zero_point = op.inputs[-2:]
    usable = scale.shape == zero_point.shape == () and is_ordinary_scale(scale)
    return (scale, zero_point) if usable else None


def _fits(product: Op, x_scale: Value, w_scale: Value) -> bool:
    """Whether there is one scale for the input, and at most one for each output channel."""
    sums, weights = product.output, product.inputs[2]
    if None in (sums.shape, x_scale.shape, w_scale.shape) or weights.dtype not in EIGHT_BIT:
        return False
    channel = 1 - sums.rank if product.primitive is p.CONV_INTEGER else -1
    if varying_axes(x_scale) or max(x_scale.rank, w_scale.rank) > sums.rank:
        return False
    axes = varying_axes(w_scale)
    return not axes or (axes == {channel} and sums.dim(channel) != 1)


def _in_floats(w: Lowering, product: Op, x_scale: Value, w_scale: Value) -> Value:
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


def _product_behind(w: Lowering, sums: Value) -> Op | None:
    return w.made_by(sums, p.CONV_INTEGER, p.MATMUL_INTEGER, shared=True)


def qdq_product(w: Lowering, op: Op) -> Value | None:
    """A requantized product, as Conv, Gemm or MatMul between Dequantize- and QuantizeLinear."""
    sums, x_scale, w_scale, *output = op.inputs
    product = _product_behind(w, sums)
    if product is None or not _fits(product, x_scale, w_scale):
        return None
    return write_quantize(w, _in_floats(w, product, x_scale, w_scale), *output)


def _splits(w: Lowering, product: Op, factor: Value) -> list[tuple[Value, ...]]:
    """The ways to take a factor for the input's scale times the weight's."""
    if scales := w.made_by(factor, p.MUL, shared=True):  # the input's is the dynamic one
        return sorted([scales.inputs, scales.inputs[::-1]], key=lambda s: s[0].constant is not None)
    if known := parameters_of(w, product.inputs[0]):  # two constants, which were folded
        return [(known[0], w.div(factor, known[0]))]
    return [(w.like(1, factor), factor)]


def scaled_product(w: Lowering, op: Op) -> Value | None:
    """The same for sums that are cast to floats and scaled, as dynamic quantization leaves them."""
    for floats, factor in (op.inputs, op.inputs[::-1]):
        if floats.dtype != FLOAT32 or (cast := w.made_by(floats, p.CAST)) is None:
            continue
        biased = w.made_by(cast.inputs[0], p.ADD)  # a bias that was quantized at run time
        sums, bias = biased.inputs if biased else (cast.inputs[0], None)
        if (product := _product_behind(w, sums)) is None:
            continue
        for split in _splits(w, product, factor):
            if _fits(product, *split):
                real = _in_floats(w, product, *split)
                return w.add(real, bias and w.mul(w.cast(bias, FLOAT32), factor))
    return None


def qlinear_product(w: Lowering, op: Op) -> Value | None:
    """A requantized product, as QLinearConv or QLinearMatMul."""
    sums, x_scale, w_scale, scale, zero_point = op.inputs
    product = _product_behind(w, sums)
    if product is None or not _fits(product, x_scale, w_scale):
        return None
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
        return w.node("QLinearConv", *operands, group=group, **window.onnx_attributes())
    if bias or (weights.rank > 2 and w_scale.shape != ()):
        return None
    return w.node("QLinearMatMul", *operands)
