"""Hands a static plan's steps to the exporter's editor, between quantize and dequantize.

Codes stand for a tensor's values over their channels' ratios, with one scale. Layers have the
ratios in their weights, and sums, pools and moves pass them on, so ordinary integer kernels compute
them all. Only where floats begin or end does a Mul apply the ratios.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantir.exporter.editing import Editor
from quantir.exporter.operators import on_codes, write_qgemm, write_qlinear_operator
from quantir.exporter.products import misread_by_openvino, write_in_floats, write_qlinear
from quantir.quantizer.planning.alignment import Alignment
from quantir.quantizer.planning.integer_plan import IntegerPlan
from quantir.quantizer.planning.layers import Layer, swap_channels
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.quotients import divisor_of
from quantir.quantizer.planning.steps import COPIES, Role, StaticPlan, Step, looked_up
from quantir.quantizer.rounding.parameters import Activations, Parameters
from quantir.quantizer.rounding.weights import IntegerWeight
from quantir.quantizer.schemes.scheme import by_channel, integer_product, write_lookup
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT32, Array, DType, integer_range, is_float
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import operation
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import TensorType
from quantir.runtime.primitives.quantized.quantization import quantize

_NUDGE = 2.0**-60  # of a step


@dataclass(frozen=True)
class Solution:
    plan: StaticPlan
    parameters: Mapping[str, Parameters]
    alignment: Alignment
    empty_below: Mapping[str, float]
    """For some results of softmaxes, the greatest score of a row that gets only zeros."""
    layers: dict[SourceNode, tuple[IntegerWeight, Array]]
    """Each one's weight and bias."""

    def is_wide(self, step: Step) -> bool:
        names = filter(self.parameters.__contains__, (*step.inputs, step.output))
        return any(self.parameters[name].is_wide for name in names)


class StaticWriter:
    """With `qlinear` it writes QLinear operators, and QDQ only for what those cannot express."""

    def __init__(self, w: Editor, solution: Solution, qlinear: bool) -> None:
        self.w, self.solution, self.qlinear = w, solution, qlinear
        self.plan, self.parameters = solution.plan, solution.parameters
        self._codes: dict[str, Value] = {}
        self._operands: dict[str, tuple[Value, Value]] = {}
        layers = (
            step.layer for step in self.plan.steps.values() if not self.solution.is_wide(step)
        )
        filters = (layer.weight.shape for layer in layers if layer and not layer.is_matrix)
        self._qlinear_conv = not misread_by_openvino(filters)

    def write(self, node: SourceNode) -> bool:
        """False for a node that is to be kept."""
        plan, w = self.plan, self.w
        if step := plan.steps.get(node):
            if step.layer:
                self._write_layer(step, step.layer)
            else:
                self._write_step(step)
            if step.output in plan.coded:
                self._restore(step.output)
        elif table := plan.tables.get(node):
            write_lookup(w, table)
        elif read := plan.decisions.get(node):
            # The others are restored under their names, by which their error is measured.
            w.keep(node.proto, operands={x: self._real(x) for x in read if x not in plan.coded})
        elif node.origin.operator == "Shape" and (x := node.proto.input[0]) in plan.coded:
            w.keep(node.proto, operands={x: self._codes[x]})
        else:
            return node in plan.absorbed
        return True

    def _write_layer(self, step: Step, layer: Layer) -> None:
        w, coded = self.w, step.output in self.plan.coded
        weight, bias = self.solution.layers[step.node]
        relative = self.parameters[step.output].relative if coded else 1
        scales = (weight.scale / relative).astype(FLOAT32)
        if layer.product is None:
            self._quantize_result(step, self._transposed(layer, weight, bias), has_ratios=False)
            return
        x, x_scale, zero_point = self._triple(layer.input)
        product = integer_product(w, layer, x, zero_point, weight, bias)
        w_scale = w.weight(f"{step.node.key}_weight_scale", scales)
        if (
            self.qlinear
            and not self.solution.is_wide(step)
            and (layer.is_matrix or self._qlinear_conv)
        ):
            output = self._stored(step.output) if coded else None
            if output and (codes := write_qlinear(w, product, x_scale, w_scale, *output)):
                self._finish(step, codes)
                return
            if len(x.shape or ()) == 2:
                y = write_qgemm(w, product, x_scale, w_scale, output)
                if output:
                    self._finish(step, y)
                    return
            else:  # QLinearMatMul has no bias and no float result
                sums = w.emit(product.primitive, *product.inputs, **product.attributes)
                units = by_channel(layer, scales * self.parameters[layer.input].scale)
                y = w.mul(w.cast(sums, FLOAT32), w.constant(units))
        else:
            y = write_in_floats(w, product, x_scale, w_scale)
        if coded:
            self._quantize_result(step, y, has_ratios=False)
        else:
            w.define(step.output, w.cast(y, self._type(step.output).dtype))

    def _transposed(self, layer: Layer, weight: IntegerWeight, bias: Array) -> Value:
        """No runtime has ConvTranspose in integers, so the node stays, on dequantized operands."""
        w, node = self.w, layer.node
        proto = type(node.proto)()
        proto.CopyFrom(node.proto)
        proto.input[:] = "x", "w", "bias"
        codes = w.weight(f"{node.key}_weight", swap_channels(weight.codes, layer.groups))
        scale = w.constant(weight.scale[: codes.size(1)])
        units = w.constant(weight.scale * self.parameters[layer.input].scale)
        operands = {
            "x": self._dequantized(layer.input),
            "w": w.dequantize(codes, scale, w.like(0, codes), ((1, 1),)),
            "bias": w.dequantize(w.constant(bias), units, w.constant(0, bias.dtype), ((0, 1),)),
        }
        return w.copy(proto, operands, [self._type(node.key, FLOAT32)])[0]

    def _write_step(self, step: Step) -> None:
        node, dtype = step.node, self.parameters[step.output].zero_point.dtype
        is_copy = step.kind in COPIES and step.output in self.solution.alignment.aligned
        if step.output in self.solution.empty_below:
            self._write_guard(step)
        elif is_copy and not step.ops:
            self._finish(step, self._codes_of(step.inputs[0]))
        elif is_copy and self.qlinear and on_codes(self.w, node.origin, dtype):
            operands = {name: self._codes_of(name) for name in step.inputs}
            self._finish(step, self._copy(node, operands, dtype))
        elif self.qlinear and self._has_qlinear_form(step):
            sources = [self._triple(name) for name in step.inputs]
            output, result = self._stored(step.output), self._type(step.output, dtype)
            codes = write_qlinear_operator(self.w, step.kind, node.proto, sources, output, result)
            self._finish(step, codes)
        else:
            is_tied = step.output in self.solution.alignment.tied
            read = self._dequantized if is_tied else self._real
            operands = {name: read(name) for name in step.inputs}
            if step.kind is Role.OTHER:
                operands |= {name: self._constant(name, step) for name in _stored_operands(node)}
                if divisor := divisor_of(step):  # which may be rounded to 0, and 0 / 0 is NaN
                    nudge = self.w.constant(self.parameters[divisor].scale * _NUDGE, FLOAT32)
                    operands[divisor] = self.w.add(operands[divisor], nudge)
            for each in step.nodes:
                is_real = self.plan.network.is_activation(each.key)
                operands[each.key] = y = self._copy(each, operands, FLOAT32 if is_real else None)
            self._quantize_result(step, y, has_ratios=not is_tied)

    def _write_guard(self, step: Step) -> None:
        w, softmax = self.w, self.plan.makers[step.inputs[0]]
        axes = [op.attributes["axis"] for op in softmax.node.ops if op.primitive is p.SOFTMAX]
        top = w.reduce(self._real(softmax.inputs[0]), p.Reduction.MAX, axes, keepdims=True)
        is_empty = w.less(top, self.solution.empty_below[step.output])
        shares = self._real(step.inputs[0])
        self._quantize_result(step, w.where(is_empty, w.like(0, shares), shares), has_ratios=True)

    def _has_qlinear_form(self, step: Step) -> bool:
        """OpenVINO miscomputes QLinearAveragePool, and ONNX Runtime makes that by itself.

        So it is with QLinearAdd and QLinearMul, unless OpenVINO refuses the convolutions anyway.
        """
        if step.kind in (Role.ADD, Role.MUL) and not self._qlinear_conv:
            return False
        twins = Role.ADD, Role.CONCAT, Role.GLOBAL_AVERAGE_POOL, Role.MUL
        if step.kind not in twins or step.node.origin.operator != step.kind:
            return False
        plain = all(self.parameters[x].ratios is None for x in (*step.inputs, step.output))
        return (plain or step.output in self.solution.alignment.tied) and not self.solution.is_wide(
            step
        )

    def _type(self, name: str, dtype: DType | None = None) -> TensorType:
        known = self.plan.network.tensors[name].type
        return known if dtype is None else replace(known, dtype=dtype)

    def _copy(self, node: SourceNode, operands: Mapping[str, Value], dtype: DType | None) -> Value:
        types = [self._type(node.key, dtype)]
        return self.w.copy(node.proto, operands, types)[0]

    def _stored(self, name: str) -> tuple[Value, Value]:
        """A tensor's scale and zero point."""
        if name not in self._operands:
            self._operands[name] = (
                Value.of(self.parameters[name].scale, f"{name}_scale"),
                Value.of(self.parameters[name].zero_point, f"{name}_zero_point"),
            )
        return self._operands[name]

    def _codes_of(self, name: str) -> Value:
        if name not in self._codes:  # it is computed in floats
            x = self._over_ratios(name, self.w.cast(self.w.tensor(name), FLOAT32))
            self._keep(name, self.w.quantize(x, *self._stored(name)))
        return self._codes[name]

    def _over_ratios(self, name: str, x: Value) -> Value:
        """ONNX Runtime's QuantizeLinear is many times slower with an axis than with this."""
        ratios = self.parameters[name].ratios
        return x if ratios is None else self.w.mul(x, Value.of(1 / ratios, f"{name}_gains"))

    def _keep(self, name: str, codes: Value) -> None:
        codes.name = codes.name or f"{name}_codes"
        self._codes[name] = codes

    def _triple(self, name: str) -> tuple[Value, Value, Value]:
        return self._codes_of(name), *self._stored(name)

    def _dequantized(self, name: str) -> Value:
        """Each reader gets its own, as runtimes fuse a DequantizeLinear with just one node."""
        return self.w.dequantize(*self._triple(name))

    def _real(self, name: str) -> Value:
        w, parameters = self.w, self.parameters[name]
        if (ratios := parameters.ratios) is None:
            return self._dequantized(name)
        if not isinstance(self.plan, IntegerPlan):
            return w.mul(self._dequantized(name), Value.of(ratios, f"{name}_ratios"))
        scales = w.constant(
            parameters.steps.ravel()
        )  # at an output, where a Mul would be a float's
        zero_points = w.constant(np.full(ratios.size, parameters.zero_point))
        return w.dequantize(self._codes_of(name), scales, zero_points, ((-ratios.ndim, 1),))

    def _constant(self, name: str, step: Step) -> Value:
        w, array = self.w, np.asarray(self.plan.network.tensors[name].constant)
        chosen = self.parameters[step.output]
        if step.node.match(operation([p.ADD, p.SUB])):  # beyond this, as in a mask, sums saturate
            reach = sum(self.parameters[x].reach for x in (*step.inputs, step.output))
            array = array.clip(-reach, reach)
        if looked_up(step.node) is None:
            is_weight = any(op.primitive is p.MATMUL for op in step.node.ops)
            codes = Activations(chosen.zero_point.dtype, symmetric=chosen.is_wide or is_weight)
            chosen = codes.solve(array.min(initial=0), array.max(initial=0))
        stored = w.weight(f"{name}_codes", quantize(array, chosen.scale, chosen.zero_point))
        return w.dequantize(stored, w.constant(chosen.scale), w.constant(chosen.zero_point))

    def _quantize_result(self, step: Step, y: Value, *, has_ratios: bool) -> None:
        """Without `has_ratios`, `y` is already divided by them."""
        w, name, (low, high) = self.w, step.output, step.bounds
        rectifies = (low, high) == (0, math.inf)
        if not (has_ratios or rectifies) and self.parameters[name].ratios is not None:
            self._finish(step, w.quantize(y, *self._stored(name)))  # each channel has its bounds
            return
        if step.clamps:
            w.origin = step.clamps[-1].origin
            y = w.clamp(y, low, None if rectifies else high)
        y = self._over_ratios(name, y) if has_ratios else y
        self._keep(name, w.quantize(y, *self._stored(name)))

    def _finish(self, step: Step, codes: Value) -> None:
        """Clamp a step's codes, unless saturation has done so."""
        parameters = self.parameters[step.output]
        ends = integer_range(codes.dtype)
        for primitive, bound, end in zip((p.MAX, p.MIN), step.bounds, ends, strict=True):
            limit = np.clip(np.rint(bound / parameters.steps) + parameters.zero_point, *ends)
            if np.any(limit != end):
                codes = _clamped(self.w, primitive, codes, limit, parameters.is_wide)
        self._keep(step.output, codes)

    def _restore(self, name: str) -> None:
        """Give a tensor that was made as codes its floats back. They go if nothing reads them."""
        self.w.define(name, self.w.cast(self._real(name), self._type(name).dtype))


def _stored_operands(node: SourceNode) -> list[str]:
    """The constants that a node computes with, unlike those that only set it up."""
    arithmetic = (p.ADD, p.SUB, p.MUL, p.MATMUL, p.CONCAT, p.GATHER)
    values = (value for op in node.ops if op.primitive in arithmetic for value in op.inputs)
    stored = (value for value in values if value.constant is not None and is_float(value.dtype))
    return list(filter(None, map(node.name_of, stored)))


def _clamped(w: Editor, primitive: Primitive, codes: Value, limit: Array, wide: bool) -> Value:
    """onnxruntime has no Max or Min of 16 bits."""
    x = w.cast(codes, INT32) if wide else codes
    return w.cast(w.emit(primitive, x, w.constant(limit, x.dtype)), codes.dtype)
