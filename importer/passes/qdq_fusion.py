"""Replaces float operations between dequantize and quantize by integer ones.

An integer sum is the same on every machine and a float sum is not. The price is that a result may
move by one quantization step, so each rewrite checks its preconditions first.
"""

from dataclasses import dataclass

import numpy as np

from quantir.importer.passes.integer_products import BIAS_OVERFLOW, Product
from quantir.importer.passes.quantized_views import (
    Layout,
    NotFusedError,
    Quantized,
    dequantize_behind,
    quantized,
)
from quantir.importer.passes.rewriting import Rewriter, rewrite
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import integer_range
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.requantizing import is_ordinary_scale, keeps_codes, requantized
from quantir.runtime.ir.types import normalize_axes
from quantir.runtime.primitives.quantization import round_and_saturate

_MOVES = (p.RESHAPE, p.TRANSPOSE, p.SQUEEZE, p.UNSQUEEZE, p.SLICE, p.GATHER, p.BROADCAST, p.TILE)
_MAX_SCALE_RATIO = 2.0**10  # the integer sum's rounding error grows with it, to 1/32 of a step


def fuse_qdq_groups(graph: Graph) -> tuple[Graph, dict[Origin, str]]:
    """The new graph, and the reason for each node that reads codes but still computes in floats."""
    unfused: dict[Origin, str] = {}
    if not any(op.primitive is p.DEQUANTIZE for op in graph.walk()):
        return graph, unfused
    return rewrite(graph, lambda: _Fusion(unfused)), unfused


@dataclass(frozen=True)
class _Sums:
    """The integer form of a float value, kept until a quantize or a bias turns up."""

    product: Product
    sums: Value | None
    """None if they might overflow with the bias as it is."""
    bias: Value | None = None


class _Fusion:
    def __init__(self, unfused: dict[Origin, str]) -> None:
        self.unfused = unfused
        self.integer_forms: dict[Value, _Sums] = {}

    def __call__(self, b: Rewriter, op: Op) -> list[Value] | None:
        if op.primitive in (p.CONV, p.MATMUL):
            fuse, subject = self._product, op
        elif op.primitive is p.ADD:
            fuse, subject = self._bias, op
        elif op.primitive is p.QUANTIZE:
            fuse, subject = self._quantize, _before_clamps(b, op.inputs[0])[0] or op
        else:
            return None
        try:
            result = fuse(b, op)
        except NotFusedError as refusal:
            self._note(subject, refusal)
            return None
        return None if result is None else [result]

    def _note(self, op: Op, refusal: NotFusedError) -> None:
        if op.origin is not None:
            self.unfused.setdefault(op.origin, str(refusal))

    def _product(self, b: Rewriter, op: Op) -> Value | None:
        if not any(dequantize_behind(b, value, op) for value in op.inputs[:2]):
            return None
        product = Product.of(b, op)
        sums = product.sums(b, None)
        real = product.real(b, sums)
        self.integer_forms[real] = _Sums(product, sums)
        if len(op.inputs) == 2:
            return real
        bias = op.inputs[2]
        in_floats = b.add(real, b.unsqueeze(bias, range(1, op.output.rank - 1)))
        return self._biased(b, op, product, bias, in_floats)

    def _bias(self, b: Rewriter, op: Op) -> Value | None:
        """The bias of a Gemm or MatMul is a separate addition."""
        for real, bias in (op.inputs, op.inputs[::-1]):
            form = self.integer_forms.get(real)
            if form and form.bias is None and form.product.primitive is p.MATMUL_INTEGER:
                return self._biased(b, op, form.product, bias, b.add(*op.inputs))
        return None

    def _biased(
        self, b: Rewriter, op: Op, product: Product, bias: Value, in_floats: Value
    ) -> Value:
        try:
            codes = product.integer_bias(b, bias)
        except NotFusedError as refusal:
            self._note(op, refusal)
            return in_floats
        if product.may_overflow(codes):
            self._note(op, NotFusedError(BIAS_OVERFLOW))
            self.integer_forms[in_floats] = _Sums(product, None, codes)
            return in_floats
        sums = product.sums(b, codes)
        real = product.real(b, sums)
        self.integer_forms[real] = _Sums(product, sums, codes)
        return real

    def _requantize(self, b: Rewriter, form: _Sums, target: Layout) -> Value:
        product, sums, (scale, zero_point) = form.product, form.sums, target.broadcastable(b)
        if sums is None:
            sums = product.sums(b, form.bias and product.fitted_bias(b, form.bias, scale))
            if b.origin is not None:
                self.unfused.pop(b.origin, None)
        return b.emit(p.REQUANTIZE, sums, *product.scales, scale, zero_point)

    def _quantize(self, b: Rewriter, op: Op) -> Value | None:
        producer, clamps = _before_clamps(b, op.inputs[0])
        if producer is None or (op.origin is not None and producer.origin is op.origin):
            return None
        form = self.integer_forms.get(producer.output)
        reads_codes = any(dequantize_behind(b, value, producer) for value in producer.inputs)
        if not (form or reads_codes or producer.primitive is p.DEQUANTIZE):
            return None
        target = Layout.of(op, "the output")
        if clamps and (not is_ordinary_scale(target.scale) or target.zero_point.constant is None):
            raise NotFusedError(
                "an activation follows, which needs a positive constant as the output's scale"
                " and a constant zero point"
            )
        b.origin = producer.origin
        codes = self._requantize(b, form, target) if form else _on_codes(b, producer, target)
        if codes is None:
            return None
        for clamp in clamps:  # quantizing keeps order, so it commutes with min and max
            b.origin = clamp.origin
            codes = _clamp_codes(b, codes, clamp, target)
        return codes


def _before_clamps(b: Rewriter, value: Value) -> tuple[Op | None, list[Op]]:
    """Look through Relu and Clip with constant bounds, and return them in order."""
    clamps: list[Op] = []
    while len(clamps) < 4 and (clamp := b.made_by(value, p.MIN, p.MAX)):
        bound = clamp.inputs[1].scalar()
        if bound is None or np.isnan(bound) or clamp.inputs[1].shape != ():
            break
        clamps.insert(0, clamp)
        value = clamp.inputs[0]
    return b.producer(value), clamps


def _clamp_codes(b: Rewriter, codes: Value, clamp: Op, target: Layout) -> Value:
    constants = (np.asarray(v.constant) for v in (clamp.inputs[1], *target.broadcastable(b)))
    with np.errstate(over="ignore"):
        bound, scale, zero_point = np.broadcast_arrays(*constants)
        limit = round_and_saturate(bound / scale, zero_point, codes.dtype)
    low, high = integer_range(codes.dtype)
    if np.all(limit == (low if clamp.primitive is p.MAX else high)):
        return codes
    return b.emit(clamp.primitive, codes, b.constant(limit))


def _on_codes(b: Rewriter, op: Op, target: Layout) -> Value | None:
    """The integer form of `op`, whose result is quantized to `target`."""
    if op.primitive is p.DEQUANTIZE:
        same = _same_layout(Layout.of(op, "the input"), target)
        return op.inputs[0] if same else None
    if op.primitive is p.ADD:
        return _add(b, [quantized(b, value, op, "an addend") for value in op.inputs], target)
    if op.primitive is p.CONCAT:
        return _concat(b, op, target)
    if op.primitive is p.REDUCE and op.attributes["kind"] is p.Reduction.MEAN:
        return _mean(b, op, target)
    if op.primitive is p.MAX_POOL or op.primitive in _MOVES:
        return _move(b, op, target)
    raise NotFusedError("the operator has no integer form")


def _same_layout(source: Layout, target: Layout) -> bool:
    parameters = (source.scale, source.zero_point), (target.scale, target.zero_point)
    aligned = source.axis == target.axis or None in (source.axis, target.axis)
    return aligned and keeps_codes(*parameters)


def _add(b: Rewriter, addends: list[Quantized], target: Layout) -> Value:
    scales = [layout.scale for layout in (*(addend.layout for addend in addends), target)]
    if not all(map(is_ordinary_scale, scales)):
        raise NotFusedError("the scales are not positive constants")
    operands = [v for addend in addends for v in (addend.codes, *addend.layout.broadcastable(b))]
    output = target.broadcastable(b)
    for scale in operands[1::3]:
        if np.any(np.asarray(scale.constant) / output[0].constant > _MAX_SCALE_RATIO):
            raise NotFusedError("an addend's scale is so much larger that the sum would be inexact")
    return b.emit(p.QUANTIZED_ADD, *operands, *output)


def _concat(b: Rewriter, op: Op, target: Layout) -> Value:
    parts = [quantized(b, value, op, "an input") for value in op.inputs]
    if target.axis is not None or any(part.layout.axis is not None for part in parts):
        return _concat_channels(b, op, parts, target)
    parameters = (target.scale, target.zero_point)
    rescaled = [
        requantized(b, part.codes, (part.layout.scale, part.layout.zero_point), parameters)
        for part in parts
    ]
    return b.concat(rescaled, op.attributes["axis"])


def _concat_channels(b: Rewriter, op: Op, parts: list[Quantized], target: Layout) -> Value:
    """A plain copy, if the output's per-channel parameters are those of the inputs, joined."""
    axis = op.attributes["axis"] % op.output.rank - op.output.rank
    start = 0
    for part in parts:
        expected = target
        if target.axis == axis and isinstance(size := part.codes.dim(axis), int):
            scale, zero_point = (
                v if v.constant is None or not v.shape else b.constant(v.constant[start:][:size])
                for v in (target.scale, target.zero_point)
            )
            expected, start = Layout(scale, zero_point, axis), start + size
        if not _same_layout(part.layout, expected):
            raise NotFusedError("the per-channel scales of the inputs and of the output differ")
    return b.concat([part.codes for part in parts], axis)


def _mean(b: Rewriter, op: Op, target: Layout) -> Value:
    x = quantized(b, op.inputs[0], op, "the input")
    listed = op.inputs[1].ints() if len(op.inputs) > 1 else None
    if listed is None or x.codes.shape is None:
        raise NotFusedError("the axes are not constant")
    axes = normalize_axes(listed, x.codes.rank)
    keepdims = op.attributes["keepdims"]
    if x.layout.axis is not None and x.layout.axis + x.codes.rank in axes:
        raise NotFusedError("the input's scales vary along an axis that is averaged over")
    if target.axis is not None and not keepdims:
        raise NotFusedError("the output is quantized per axis, and axes are dropped")
    operands = (x.codes, *x.layout.broadcastable(b), *target.broadcastable(b))
    mean = b.emit(p.QUANTIZED_MEAN, *operands, axes=axes)
    return mean if keepdims else b.squeeze(mean, axes)


def _move(b: Rewriter, op: Op, target: Layout) -> Value:
    """An operation that only selects elements gives the same codes whichever side it is on."""
    x = quantized(b, op.inputs[0], op, "the input")
    source = x.layout
    pooled_channels = op.primitive is p.MAX_POOL and source.axis == 1 - op.output.rank
    if not (source.axis is None or pooled_channels) or not is_ordinary_scale(source.scale):
        raise NotFusedError("the input's scale is not one positive constant")
    moved = b.emit(op.primitive, x.codes, *op.inputs[1:], **op.attributes)
    if _same_layout(source, target):
        return moved
    real = b.dequantize(moved, source.scale, source.zero_point, source.blocks)
    return b.quantize(real, target.scale, target.zero_point, target.blocks)
