"""Conv, Gemm and MatMul in one form, with the bias or normalization that follows folded in."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
import onnx

from quantir.quantizer.channels import Channels
from quantir.quantizer.network import Network, attribute, key, operator
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, Array

_MAX_TERMS = 2**30 // (255 * 127)  # the products get half of int32, and the bias the other half


class StaysFloatError(Exception):
    """A node cannot be quantized. The text says why, for the summary."""


@dataclass
class Layer:
    node: onnx.NodeProto
    weight: Array
    """[outputs, inputs of a group, kernel...], as Conv has it."""
    bias: Array
    groups: int = 1
    folded: list[onnx.NodeProto] = field(default_factory=list)

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def output(self) -> str:
        return key([self.node, *self.folded][-1])

    @property
    def reads(self) -> Channels:
        return Channels(1 - self.weight.ndim, self.weight.shape[1] * self.groups)

    @property
    def writes(self) -> Channels:
        return Channels(1 - self.weight.ndim, len(self.weight))

    def along_inputs(self, values: Array) -> Array:
        """A value for each input channel, shaped to broadcast against the weight."""
        by_output = np.repeat(values.reshape(self.groups, -1), len(self.weight) // self.groups, 0)
        return by_output.reshape(*by_output.shape, *[1] * (self.weight.ndim - 2))

    def along_outputs(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def scale_outputs(self, factors: Array) -> None:
        self.weight = self.weight * self.along_outputs(factors).astype(FLOAT32)
        self.bias = self.bias * factors


def read_layer(network: Network, node: onnx.NodeProto, excluded: Container[str]) -> Layer:
    weight = network.constant(node.input[1])
    if weight is None or network.constant(node.input[0]) is not None:
        raise StaysFloatError("it does not multiply an activation by a stored weight")
    if weight.dtype != FLOAT32:
        raise StaysFloatError(f"its weight is {weight.dtype}, not float32")
    if node.op_type != "Conv":
        shape = network.tensors[node.input[0]].shape
        if weight.ndim != 2 or (shape is not None and len(shape) < 2) or attribute(node, "transA"):
            raise StaysFloatError("it is not a product of rows and one matrix")
        weight = weight if attribute(node, "transB") else weight.T
        weight = weight * np.float32(attribute(node, "alpha", 1))
    if not weight.size or weight[0].size > _MAX_TERMS:
        raise StaysFloatError("its sums are empty, or so long that they might overflow int32")
    layer = Layer(node, weight, np.zeros(len(weight)), attribute(node, "group", 1))
    if len(node.input) > 2 and node.input[2]:
        bias = network.constant(node.input[2])
        if bias is not None and node.op_type == "Gemm":
            bias = _per_output(network, layer, bias)
        if bias is None:
            raise StaysFloatError("its bias is not one stored value for each channel")
        layer.bias = bias.astype(FLOAT64) * attribute(node, "beta", 1)
    with np.errstate(all="ignore"):
        while (reader := network.only_reader(layer.output)) and key(reader) not in excluded:
            if not _fold(network, layer, reader):
                break
            layer.folded.append(reader)
    if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
        raise StaysFloatError("its weight or bias holds NaN or infinity")
    return layer


def _fold(network: Network, layer: Layer, node: onnx.NodeProto) -> bool:
    """Make `node` part of the layer, if it scales or shifts each channel by a constant."""
    others = [network.constant(name) for name in node.input if name not in ("", layer.output)]
    constants = [array.astype(FLOAT64) for array in others if array is not None]
    if operator(node) in ("Add", "Mul") and len(constants) == 1:
        if (values := _per_output(network, layer, constants[0])) is None:
            return False
        if node.op_type == "Add":
            layer.bias = layer.bias + values
        else:
            layer.scale_outputs(values)
        return True
    if operator(node) == "BatchNormalization" and _normalizes_channels(network, layer, node):
        if [array.shape for array in constants] != [layer.bias.shape] * 4:
            return False
        gain, shift, mean, variance = constants
        layer.bias = layer.bias - mean
        layer.scale_outputs(gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5)))
        layer.bias += shift
        return True
    return False


def _normalizes_channels(network: Network, layer: Layer, node: onnx.NodeProto) -> bool:
    on_axis_1 = len(network.tensors[layer.output].shape or ()) == layer.weight.ndim
    training = attribute(node, "training_mode") or any(node.output[1:])
    return node.input[0] == layer.output and on_axis_1 and not training


def _per_output(network: Network, layer: Layer, array: Array) -> Array | None:
    """An operand that broadcasts against the layer's result, if it varies by channel only."""
    axis, count = layer.writes
    if array.ndim > max(len(network.tensors[layer.output].shape or ()), layer.weight.ndim):
        return None
    if array.size == 1 or (array.ndim >= -axis and array.size == array.shape[axis] == count):
        return np.broadcast_to(array.ravel(), count)
    return None
