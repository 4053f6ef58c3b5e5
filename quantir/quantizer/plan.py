"""Decides which nodes compute on 8-bit codes and which tensors get a scale. It needs no data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import onnx

from quantir.quantizer.channels import PRODUCTS
from quantir.quantizer.layers import Layer, StaysFloatError, read_layer
from quantir.quantizer.network import Network, attribute, key, operator
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import FLOAT32

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
MOVES = (*RESHAPES, "Gather", "Slice", "Transpose")
POOLS = ("AveragePool", "GlobalAveragePool", "MaxPool")
_JOINS = ("Add", "Concat", "Mul")
_SMALLEST_TABLE = 1 << 16  # a smaller one saves little, and may be anchors or angles


@dataclass
class Step:
    """A node that reads codes, with the Relu and Clip nodes that follow it."""

    node: onnx.NodeProto
    inputs: list[str]
    layer: Layer | None = None
    clamps: list[onnx.NodeProto] = field(default_factory=list)
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def unclamped(self) -> str:
        return self.layer.output if self.layer else key(self.node)

    @property
    def output(self) -> str:
        return key(self.clamps[-1]) if self.clamps else self.unclamped


class Plan:
    """Nodes are known by their `key`."""

    def __init__(self, network: Network, exclude: Iterable[str]) -> None:
        self.network = network
        self.excluded = _excluded(network, exclude)
        self.steps: dict[str, Step] = {}
        self.absorbed: set[str] = set()
        """Nodes that became part of a step."""
        self.tables: set[str] = set()
        """Gather nodes whose embedding table is stored in 8 bits."""
        self.floats: dict[str, str] = {}
        """The reason for each node that stays in floats."""
        self.coded: set[str] = set()
        """Tensors that a step makes as codes. A float node that reads one dequantizes it."""
        self.layers = self._read_layers()
        self._layer_inputs = {layer.input for layer in self.layers.values()}
        for node in network.nodes:
            if key(node) not in self.absorbed and network.is_activation(key(node)):
                try:
                    self._place(node)
                except StaysFloatError as reason:
                    self.floats.setdefault(key(node), str(reason))
        self.quantized = sorted(self.coded.union(*(step.inputs for step in self.steps.values())))

    def _read_layers(self) -> dict[str, Layer]:
        layers = {}
        for node in self.network.nodes:
            if operator(node) in PRODUCTS and key(node) not in self.excluded:
                try:
                    layers[key(node)] = layer = read_layer(self.network, node, self.excluded)
                    self.absorbed.update(map(key, layer.folded))
                except StaysFloatError as reason:
                    self.floats[key(node)] = str(reason)
        return layers

    def _place(self, node: onnx.NodeProto) -> None:
        if key(node) in self.excluded:
            raise StaysFloatError("it is excluded")
        if self._reads_table(node):
            self.tables.add(key(node))
            return
        layer = self.layers.get(key(node))
        step = Step(node, [layer.input] if layer else self._coded_inputs(node), layer)
        if layer or node.op_type == "Add":
            self._take_clamps(step)
        # A matrix product can give floats at no cost, which keeps logits and residuals precise.
        if node.op_type in ("Gemm", "MatMul") and step.output not in self._layer_inputs:
            step = Step(node, step.inputs, layer)
        else:
            self.coded.add(step.output)
        self.absorbed.update(map(key, step.clamps))
        self.steps[key(node)] = step

    def _coded_inputs(self, node: onnx.NodeProto) -> list[str]:
        """Only a layer is worth quantizing a tensor for. Other nodes use the codes there are."""
        if operator(node) not in (*MOVES, *POOLS, *_JOINS) or _is_unusual_pool(node):
            raise StaysFloatError("it has no 8-bit form")
        inputs = list(node.input if node.op_type in _JOINS else node.input[:1])
        if self.coded.isdisjoint(inputs):
            raise StaysFloatError("its inputs are floats")
        if not all(name in self.coded or name in self._layer_inputs for name in inputs):
            raise StaysFloatError("one of its inputs stays a float")
        return inputs

    def _take_clamps(self, step: Step) -> None:
        while (node := self.network.only_reader(step.output)) and key(node) not in self.excluded:
            bounds = self._bounds(node)
            if bounds is None or not bounds[0] <= 0 <= bounds[1]:
                return
            step.bounds = max(step.bounds[0], bounds[0]), min(step.bounds[1], bounds[1])
            step.clamps.append(node)

    def _bounds(self, node: onnx.NodeProto) -> tuple[float, float] | None:
        if operator(node) != "Clip":
            return (0, math.inf) if operator(node) == "Relu" else None
        low, high = (
            self.network.tensors[name].scalar() if name else default
            for name, default in zip([*node.input[1:], "", ""], (-math.inf, math.inf), strict=False)
        )
        return None if low is None or high is None else (low, high)

    def _reads_table(self, node: onnx.NodeProto) -> bool:
        if operator(node) != "Gather" or attribute(node, "axis", 0) != 0:
            return False
        table = self.network.constant(node.input[0])
        if table is None or (table.dtype, table.ndim) != (FLOAT32, 2):
            return False
        return table.size >= _SMALLEST_TABLE and math.isfinite(table.sum(dtype=float))


def _is_unusual_pool(node: onnx.NodeProto) -> bool:
    """QLinearAveragePool has no dilations, and counts an overhang that AveragePool does not."""
    if node.op_type != "AveragePool":
        return any(node.output[1:])
    overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return bool(overhang) or set(attribute(node, "dilations", [1])) != {1}


def _excluded(network: Network, patterns: Iterable[str]) -> set[str]:
    excluded = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        matches = {
            key(node)
            for node in network.nodes
            for name in filter(None, (node.name, node.op_type, key(node)))
            if name == pattern or fnmatchcase(name, pattern)
        }
        if not matches:
            raise InputError(f"cannot exclude '{pattern}': no node has that name, type or output")
        excluded |= matches
    return excluded
