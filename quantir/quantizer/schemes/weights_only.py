"""Weights of 4 or 8 bits in blocks, and activations that stay floats."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from quantir.exporter.blockwise import (
    Blockwise,
    write_dequantized_product,
    write_dequantized_rows,
    write_nbits_product,
    write_nbits_rows,
)
from quantir.exporter.editing import Editor
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.ranges import Precision
from quantir.quantizer.options import Options
from quantir.quantizer.planning.layers import Layer, StaysFloatError
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.quantizer.rounding.blocks import BlockScheme
from quantir.quantizer.rounding.compensation import with_moments
from quantir.quantizer.schemes.scheme import Built, Scheme, Widening, layers_of
from quantir.runtime.ir.dtypes import Array


def _check(layer: Layer) -> None:
    if not layer.is_matrix:
        raise StaysFloatError("only matrices are quantized in blocks")


class WeightsOnly(Scheme[Plan]):
    def __init__(self, root: Network, options: Options) -> None:
        super().__init__(root, options)
        self._matrices: dict[tuple[SourceNode, int], Blockwise] = {}

    def plan(self, network: Network, excluded: Mapping[SourceNode, str]) -> Plan:
        return Plan(network, excluded, _check)

    def widenings(
        self, outputs: Collection[str], samples: Sequence[Batch], ranked: Callable[[], list[str]]
    ) -> list[Widening]:
        return [*map(Widening, ranked())] if self.options.weight_bits == 4 else []

    def build(self, precision: Precision) -> Built:
        options, plans = self.options, self.plans_without(precision.floats)
        nodes = [node for plan in plans.values() for node in plan.quantized_nodes()]
        bits = {node: 8 if node.path in precision.wide else options.weight_bits for node in nodes}
        new = [x for x in layers_of(plans.values()) if (x.node, bits[x.node]) not in self._matrices]
        batches = () if precision.wide else self.batches  # beside 4 bits, 8 need no compensation
        for layer, moments in with_moments(self.root, new, batches, options.progress):
            self._quantize(layer.node, layer.weight, bits[layer.node], moments)
        for plan in plans.values():
            for node, table in plan.tables.items():
                if (node, bits[node]) not in self._matrices:
                    self._quantize(node, table.weight, bits[node], None)
        serializer = self.write(lambda w, network: partial(self._write, w, plans[network], bits))
        widened = [node for node in nodes if node.path in precision.wide]
        return Built(serializer, list(plans.values()), precision, widened=widened)

    def _quantize(self, node: SourceNode, matrix: Array, bits: int, moments: Array | None) -> None:
        scheme = BlockScheme(bits, self.options.block_size, self.options.symmetric)
        dtype = node.network.tensors[node.key].dtype
        self._matrices[node, bits] = scheme.quantize(f"{node.key}_weight", matrix, dtype, moments)

    def _write(
        self, w: Editor, plan: Plan, bits: Mapping[SourceNode, int], node: SourceNode
    ) -> bool:
        if table := plan.tables.get(node):
            asked = self.options.format == "qoperator"  # not by default: OpenVINO refuses its rows
            write_rows = write_nbits_rows if asked else write_dequantized_rows
            rows = write_rows(w, self._matrices[node, bits[node]], w.tensor(table.indices))
            w.define(node.key, rows)
        elif layer := plan.layers.get(node):
            write = write_nbits_product if self.options.is_qoperator else write_dequantized_product
            y = write(w, w.tensor(layer.input), self._matrices[node, bits[node]])
            if layer.bias.any():
                y = w.add(y, w.weight(f"{node.key}_bias", layer.bias.astype(y.dtype)))
            w.define(layer.output, y)
        return node in bits or node in plan.absorbed

    def simulate(self, layer: Layer, x: Array) -> Array:
        weight = self._matrices[layer.node, self.options.weight_bits].real()
        return layer.compute(x, weight, layer.bias)
