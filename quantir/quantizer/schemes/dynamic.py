"""8-bit weights, and activations that are quantized as the model runs. It needs no data."""

from collections.abc import Mapping
from functools import partial

from quantir.exporter.editing import Editor
from quantir.exporter.saturation import can_saturate
from quantir.quantizer.calibration.ranges import Precision
from quantir.quantizer.options import Options
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.rounding.compensation import with_moments
from quantir.quantizer.rounding.weights import IntegerWeight, quantize_weight
from quantir.quantizer.schemes.scheme import (
    Built,
    Scheme,
    by_channel,
    integer_product,
    layers_of,
    write_lookup,
)
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.primitives.quantized.quantization import dequantize, dynamic_quantize


class Dynamic(Scheme[Plan]):
    def __init__(self, root: Network, options: Options) -> None:
        super().__init__(root, options)
        self._weights: dict[SourceNode, IntegerWeight] = {}

    def plan(self, network: Network, excluded: Mapping[SourceNode, str]) -> Plan:
        return Plan(network, excluded)

    def build(self, precision: Precision) -> Built:
        options, plans = self.options, self.plans_without(precision.floats)
        layers = list(layers_of(plans.values()))
        new = (layer for layer in layers if layer.node not in self._weights)
        for layer, moments in with_moments(self.root, new, self.batches, options.progress):
            self._weights[layer.node] = quantize_weight(layer, None, options.weight_range, moments)
        serializer = self.write(lambda w, network: partial(self._write, w, plans[network], {}))
        at_risk = (layer for layer in layers if options.full_range and layer.is_matrix)
        saturating = sum(can_saturate(self._weights[layer.node].codes, 1) for layer in at_risk)
        return Built(serializer, list(plans.values()), precision, saturating)

    def _write(
        self, w: Editor, plan: Plan, inputs: dict[str, tuple[Value, ...]], node: SourceNode
    ) -> bool:
        """`inputs` has the tensors that are quantized so far, for the next layer that reads one."""
        if table := plan.tables.get(node):
            write_lookup(w, table)
        elif layer := plan.layers.get(node):
            x, weight = w.tensor(layer.input), self._weights[node]
            if layer.input not in inputs:
                inputs[layer.input] = w.emit_many(p.DYNAMIC_QUANTIZE, w.cast(x, FLOAT32))
            codes, scale, zero_point = inputs[layer.input]
            op = integer_product(w, layer, codes, zero_point, weight, None)
            sums = w.cast(w.emit(op.primitive, *op.inputs, **op.attributes), FLOAT32)
            scales = w.weight(f"{node.key}_weight_scale", by_channel(layer, weight.scale))
            y = w.mul(sums, w.mul(scale, scales))
            if layer.bias.any():
                y = w.add(
                    y, w.weight(f"{node.key}_bias", by_channel(layer, layer.bias).astype(FLOAT32))
                )
            w.define(layer.output, w.cast(y, x.dtype))
        return node in plan.tables or node in plan.layers or node in plan.absorbed

    def simulate(self, layer: Layer, x: Array) -> Array:
        rounded = dequantize(*dynamic_quantize(x.astype(FLOAT32)))
        return layer.compute(rounded, self._weights[layer.node].real(layer), layer.bias)
