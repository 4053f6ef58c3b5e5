"""Replaces float operations between dequantize and quantize by integer ones.

An integer sum is the same on every machine and a float sum is not. The price is that a result may
move by one quantization step, so each rewrite checks its preconditions first.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, Array, DType, integer_range, is_integer
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Rule, constant
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Missed, Rewrite, Rewriter
from quantir.runtime.ir.types import normalize_axes
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import Pass, applying, rule_pass, run_passes
from quantir.runtime.passes.folding import fold_constants
from quantir.runtime.passes.qdq import respelling
from quantir.runtime.passes.qdq.halves import widen_groups
from quantir.runtime.passes.qdq.layers import (
    Layer,
    Sums,
    find_layer,
    finished,
    integer_sums,
    reads_product,
)
from quantir.runtime.passes.qdq.moves import moved, on_codes
from quantir.runtime.passes.qdq.operands import (
    EITHER_WIDTH,
    codes_behind,
    dequantize_behind,
    has_codes,
    plain_codes,
    selects_codes,
)
from quantir.runtime.passes.qdq.products import BIAS_OVERFLOW, Product
from quantir.runtime.passes.qdq.quantized import CLAMP, LONGEST_TRACE, Quantized
from quantir.runtime.passes.qdq.requantizing import (
    is_ordinary_scale,
    keeps_codes,
    requantized,
    scale_of,
    stored,
)
from quantir.runtime.passes.qdq.stored import is_stored
from quantir.runtime.primitives.quantized.quantization import round_and_saturate, write_dequantize
from quantir.runtime.primitives.quantized.scale_layouts import from_broadcast, varying_axes

_MAX_SCALE_RATIO = 2.0**10  # the integer sum's rounding error grows with it, to 1/32 of a step
# The one formula that is fused all the same: a quantizer that adds the zero point, and then rounds.
_SHIFTED = p.QUANTIZE(p.ADD(p.DIV("x", constant("scale")), constant("shift")), 1, 0, fixed=True)


def fuse_qdq_groups(unfused: dict[Origin, str], tolerance: float = 0) -> Pass:
    """`unfused` gets the reason for each node that reads codes but still computes in floats.

    With a `tolerance`, a bias may move by so many steps of the output to become an integer, a sum
    of layers becomes one of their dequantized sums, and layers of 16-bit codes are fused too. Only
    a chip without floats needs that.
    """

    def note(origin: Origin | None, reason: str) -> None:
        if origin is not None:
            unfused.setdefault(origin, reason)

    def rules(graph: Graph) -> list[Rewrite]:
        fusion = _Fusion(unfused, note, tolerance)
        found: list[Rewrite] = [
            Rule(p.MATMUL("x", "w") | p.CONV("x", "w", channels_last=False), fusion.product),
            Rule(p.ADD(p.MUL().named("real").shared(), "bias"), fusion.bias),
            Rule(p.QUANTIZE("x", fixed=False), fusion.quantize),
            Rule(_SHIFTED, fusion.quantize),
        ]
        return [*found, Rule(p.QUANTIZE("x", fixed=True), fusion.layer)] if tolerance else found

    def fuse(graph: Graph) -> Graph:
        if not any(op.primitive in (p.QUANTIZE, p.DEQUANTIZE) for op in graph.walk()):
            return graph
        passes = [applying(*respelling.RULES), rule_pass(rules, note)]
        with np.errstate(all="ignore"):
            wide = run_passes(graph, [widen_groups(note)])
            fused = run_passes(wide, passes)
            if wide is not graph and not tolerance:  # a group that stays in floats keeps its type
                left = {op.origin for op in fused.walk() if op.primitive is p.QUANTIZE}
                fused = run_passes(graph, [widen_groups(note, left), *passes])
        if fused is graph:
            return graph
        # Or sums that nothing reads could lend their name to a chip's accumulator.
        return fold_constants(remove_dead_code(fused) if tolerance else fused)

    return fuse


@dataclass
class _Fusion:
    unfused: dict[Origin, str]
    note: Missed
    tolerance: float
    known: dict[Value, Sums] = field(default_factory=dict)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return EITHER_WIDTH if self.tolerance else EIGHT_BIT

    def product(self, b: Rewriter, match: Match) -> Value | None:
        if not (has_codes(b, match["x"]) or dequantize_behind(b, match["w"])):
            return None
        if (dtype := match.root.output.dtype) != FLOAT32:
            if is_integer(dtype):
                return None
            raise NoMatchError(f"it computes in {dtype}, not float32")
        product, bias = Product.of(b, match.root, self.dtypes), match.root.operands.get("bias")
        if product.is_wide:  # it is of use only if it is quantized again
            self.known[match.root.output] = Sums(product, None, b.origin, real_bias=bias)
            return None
        real = product.real(b, sums := product.sums(b, None))
        self.known[real] = form = Sums(product, sums, b.origin)
        if bias is None:
            return real
        return self._biased(b, form, bias, b.add(real, b.unsqueeze(bias, range(1, real.rank - 1))))

    def bias(self, b: Rewriter, match: Match) -> Value | None:
        """The bias of a Gemm or MatMul is a separate addition."""
        form = self.known.get(match["real"])
        if form is None or form.bias or form.product.primitive is not p.MATMUL_INTEGER:
            return None
        return self._biased(b, form, match["bias"], b.add(*match.root.inputs))

    def _biased(self, b: Rewriter, form: Sums, bias: Value, real: Value) -> Value:
        product, sums = form.product, None
        try:
            codes = product.integer_bias(b, bias)
        except NoMatchError as refusal:
            self.note(b.origin, str(refusal))
            return real
        if product.may_overflow(codes):
            self.note(b.origin, BIAS_OVERFLOW)
        else:
            real = product.real(b, sums := product.sums(b, codes))
        self.known[real] = replace(form, value=sums, origin=b.origin, bias=codes, real_bias=bias)
        return real

    def _requantize(self, b: Rewriter, form: Sums, target: Quantized) -> Value:
        product, sums, (scale, zero_point) = form.product, form.value, target.broadcastable(b)
        if sums is None:
            sums = product.sums(b, form.bias and product.fitted_bias(b, form.bias, scale))
            self._fused(b.origin)
        return b.emit(p.REQUANTIZE, sums, *product.scales, scale, zero_point)

    def _fused(self, *origins: Origin | None) -> None:
        for origin in filter(None, origins):
            self.unfused.pop(origin, None)

    def layer(self, b: Rewriter, match: Match) -> Value | None:
        found = find_layer(b, match["x"], self.known)
        return (
            self._folded(b, found, plain_codes(match.root, "y", "the output", self.dtypes))
            if found
            else None
        )

    def _folded(self, b: Rewriter, layer: Layer, target: Quantized) -> Value:
        b.origin, (scale, zero_point) = layer.origin, target.broadcastable(b)
        stored(zero_point, "a zero point")
        if layer.moves and target.blocks:
            raise NoMatchError("it is rearranged before it is quantized per axis")
        if self.tolerance:  # if it fails now, that is the better reason
            self._fused(*layer.nodes)
        sums, scales = integer_sums(b, layer, scale, self.tolerance)
        self._fused(*layer.nodes)
        codes = b.emit(p.REQUANTIZE, sums, *scales, scale, zero_point)
        return finished(b, layer, codes, scale_of(scale), stored(zero_point))

    def _joined(self, b: Rewriter, op: Op, target: Quantized) -> Value | None:
        """A sum with a layer whose result is not rounded first, as TensorRT has its residuals."""
        first, second = op.inputs[:: -1 if is_stored(op["a"], b.uses) else 1]
        inner = b.uses.made_by(first, p.ADD)
        if inner and op.primitive is p.ADD and is_stored(second, b.uses):  # the bias comes last
            x, other = sorted(inner.inputs, key=lambda each: not reads_product(b, each, self.known))
            op = replace(op, inputs=(b.add(x, second), other))
        layers = [find_layer(b, value, self.known) for value in op.inputs]
        if not any(layers):
            return None
        addends, (step, _) = [], target.broadcastable(b)
        for value, layer in zip(op.inputs, layers, strict=True):
            if layer is None:
                found = codes_behind(b, value, "an addend", self.dtypes)
                addends.append(
                    b.dequantize(found.codes, found.scale, found.zero_point, found.blocks)
                )
            else:
                addends.append(_real_sums(b, layer, step, self.tolerance / 8))
        self._fused(*(node for layer in filter(None, layers) for node in layer.nodes))
        total = b.emit(op.primitive, *addends)
        return b.quantize(total, target.scale, target.zero_point, target.blocks)

    def _codes(self, b: Rewriter, op: Op, target: Quantized) -> Value | None:
        """The integer form of `op`, whose result is quantized to `target`."""
        form = self.known.get(op.output)
        try:
            layer = None if form and not self.tolerance else find_layer(b, op.output, self.known)
            if layer:
                return self._folded(b, layer, target)
        except NoMatchError:
            if form is None or form.product.is_wide:
                raise
        b.origin = op.origin
        if form:
            return self._requantize(b, form, target)
        joins = self.tolerance and op.primitive in (p.ADD, p.SUB)
        if joins and (codes := self._joined(b, op, target)):
            return codes
        reads_codes = op.primitive is p.DEQUANTIZE or any(
            dequantize_behind(b, x) for x in op.inputs
        )
        return _on_codes(b, op, target) if reads_codes else None

    def quantize(self, b: Rewriter, match: Match) -> Value | None:
        real, clamps = CLAMP.trace(match["x"], b.uses, LONGEST_TRACE)
        if (producer := b.uses.producers.get(real)) is None:
            return None
        follows_product = reads_product(b, real, self.known)
        reads_codes = any(dequantize_behind(b, value) for value in producer.inputs)
        if not (follows_product or reads_codes or producer.primitive is p.DEQUANTIZE):
            return None
        b.origin = producer.origin
        target = plain_codes(match.root, "y", "the output", self.dtypes)
        if "shift" in match.values:
            target = _shifted(
                b, match, sums=follows_product or producer.primitive in (p.ADD, p.REDUCE)
            )
        if clamps and (not is_ordinary_scale(target.scale) or target.zero_point.constant is None):
            raise NoMatchError(
                "an activation follows, which needs a positive constant as the output's scale"
                " and a constant zero point"
            )
        codes = self._codes(b, producer, target)
        if codes is None:
            return None
        for clamp in clamps:  # quantizing keeps order, so it commutes with min and max
            b.origin = clamp.root.origin
            codes = _clamp_codes(b, codes, clamp, target)
        return codes


def _real_sums(b: Rewriter, layer: Layer, step: Value, tolerance: float) -> Value:
    if layer.product.is_wide:
        raise NoMatchError("a layer of 16-bit codes must be quantized before it is added")
    if layer.moves and step.shape:
        raise NoMatchError("it is rearranged before it is quantized per axis")
    if (layer.bounds[0] > 0).any() or (layer.bounds[1] < 0).any():
        raise NoMatchError("an addend is clamped away from 0, which its sums may not reach")
    sums, scales = integer_sums(b, layer, step, tolerance)
    unit: Array | None = stored(scales[0]) * stored(scales[1])
    sums = finished(b, layer, sums, np.asarray(unit), np.zeros(()))
    for op in layer.moves:
        unit = None if unit is None else moved(unit, op)
    if unit is None or len(varying_axes(scale := b.constant(unit))) > 1:
        raise NoMatchError("an addend's channels are spread over several axes")
    return write_dequantize(b, sums, scale, b.like(0, sums))


def _shifted(b: Rewriter, match: Match, *, sums: bool) -> Quantized:
    """The parameters of `_SHIFTED` as those of a `quantize`, which differs from it only at ties."""
    codes, scale, shift = match.root.output, match["scale"], np.asarray(match["shift"].constant)
    if not np.array_equal(shift, np.clip(np.rint(shift), *integer_range(codes.dtype))):
        raise NoMatchError("the output's zero point is not one of its codes")
    many_ties = np.frexp(np.asarray(scale.constant))[0] == 0.5  # under a power of two
    if not sums or np.any(many_ties & (shift % 2 == 1)):
        raise NoMatchError("the output's zero point is added before rounding, which moves ties")
    zero_point = b.constant(shift, codes.dtype)
    same_shape = codes.shape is not None and codes.shape == match["x"].shape
    if not same_shape or len(varying_axes(scale, zero_point)) > 1:
        raise NoMatchError("the output is quantized neither per tensor nor per axis")
    return Quantized(codes, *from_broadcast(b, codes, scale, zero_point))


def _clamp_codes(b: Rewriter, codes: Value, clamp: Match, target: Quantized) -> Value:
    constants = (np.asarray(v.constant) for v in (clamp["bound"], *target.broadcastable(b)))
    with np.errstate(over="ignore"):
        bound, scale, zero_point = np.broadcast_arrays(*constants)
        limit = round_and_saturate(bound / scale, zero_point, codes.dtype)
    low, high = integer_range(codes.dtype)
    if np.all(limit == (low if clamp.root.primitive is p.MAX else high)):
        return codes
    return b.emit(clamp.root.primitive, codes, b.constant(limit))


def _on_codes(b: Rewriter, op: Op, target: Quantized) -> Value | None:
    """For an operation that is no product."""
    if target.codes.dtype not in EIGHT_BIT:
        raise NoMatchError("the operator has no integer form")
    if op.primitive is p.DEQUANTIZE:
        same = _same_parameters(plain_codes(op, "x", "the input"), target)
        return op["x"] if same else None
    if op.primitive is p.ADD:
        return _add(b, [codes_behind(b, value, "an addend") for value in op.inputs], target)
    if op.primitive is p.CONCAT:
        return _concat(b, op, target)
    if op.primitive is p.REDUCE and op.attributes["kind"] is p.Reduction.MEAN:
        return _mean(b, op, target)
    if Trait.KEEPS_CODES in op.primitive.traits:
        return _move(b, op, target)
    raise NoMatchError("the operator has no integer form")


def _same_parameters(source: Quantized, target: Quantized) -> bool:
    parameters = (source.scale, source.zero_point), (target.scale, target.zero_point)
    aligned = source.axis == target.axis or None in (source.axis, target.axis)
    return aligned and keeps_codes(*parameters)


def _add(b: Rewriter, addends: list[Quantized], target: Quantized) -> Value:
    scales = [each.scale for each in (*addends, target)]
    if not all(map(is_ordinary_scale, scales)):
        raise NoMatchError("the scales are not positive constants")
    operands = [v for addend in addends for v in (addend.codes, *addend.broadcastable(b))]
    output = target.broadcastable(b)
    for scale in (addend.broadcastable(b)[0] for addend in addends):
        if np.any(np.asarray(scale.constant) / output[0].constant > _MAX_SCALE_RATIO):
            raise NoMatchError("an addend's scale is so much larger that the sum would be inexact")
    return b.emit(p.QUANTIZED_ADD, *operands, *output)


def _concat(b: Rewriter, op: Op, target: Quantized) -> Value:
    parts = [codes_behind(b, value, "an input") for value in op.inputs]
    if target.axis is not None or any(part.axis is not None for part in parts):
        return _concat_channels(b, op, parts, target)
    parameters = (target.scale, target.zero_point)
    rescaled = [
        requantized(b, part.codes, (part.scale, part.zero_point), parameters) for part in parts
    ]
    return b.concat(rescaled, op.attributes["axis"])


def _concat_channels(b: Rewriter, op: Op, parts: list[Quantized], target: Quantized) -> Value:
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
            expected, start = replace(target, scale=scale, zero_point=zero_point), start + size
        if not _same_parameters(part, expected):
            raise NoMatchError("the per-channel scales of the inputs and of the output differ")
    return b.concat([part.codes for part in parts], axis)


def _mean(b: Rewriter, op: Op, target: Quantized) -> Value:
    x = codes_behind(b, op["x"], "the input")
    listed = op["axes"].ints() if "axes" in op.operands else None
    if listed is None or x.codes.shape is None:
        raise NoMatchError("the axes are not constant")
    axes = normalize_axes(listed, x.codes.rank)
    keepdims = op.attributes["keepdims"]
    if x.axis is not None and x.axis + x.codes.rank in axes:
        raise NoMatchError("the input's scales vary along an axis that is averaged over")
    if target.axis is not None and not keepdims:
        raise NoMatchError("the output is quantized per axis, and axes are dropped")
    operands = (x.codes, *x.broadcastable(b), *target.broadcastable(b))
    mean = b.emit(p.QUANTIZED_MEAN, *operands, axes=axes)
    return mean if keepdims else b.squeeze(mean, axes)


def _move(b: Rewriter, op: Op, target: Quantized) -> Value:
    """An operation that only selects elements gives the same codes whichever side it is on."""
    source = codes_behind(b, op["x"], "the input")
    if not selects_codes(op, source):
        raise NoMatchError("the input's scale is not one positive constant")
    codes = on_codes(b, op, source.codes)
    if _same_parameters(source, target):
        return codes
    real = b.dequantize(codes, source.scale, source.zero_point, source.blocks)
    return b.quantize(real, target.scale, target.zero_point, target.blocks)
