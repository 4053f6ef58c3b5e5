"""Products with a stored weight in one form, with the bias or normalization folded in."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from quantir.quantizer.planning.channels import Channels
from quantir.quantizer.planning.network import SourceNode
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, constant, operation
from quantir.runtime.primitives.images.window import channels_first, channels_last

WEIGHT_TYPES = (FLOAT32, FLOAT16)
_PRODUCT = operation([p.CONV, p.MATMUL], "x", constant("w"))
_AFFINE = operation([p.ADD, p.SUB, p.MUL, p.DIV], "x", constant("other"))
_WIDENED = p.CAST("x").where(
    lambda match: {match["x"].dtype, match.root.output.dtype} <= {*WEIGHT_TYPES}, "it rounds"
)
_SMALLEST_TABLE = 1 << 16  # a smaller one saves little, and may be anchors or angles
_LOOKUP = p.GATHER(constant("table"), "indices", axis=0)


class StaysFloatError(Exception):
    """A node cannot be quantized. The text says why, for the summary."""


@dataclass(eq=False)
class Layer:
    node: SourceNode
    input: str
    product: Op | None
    """The convolution or the matrix product. A transposed convolution is no single operation."""
    weight: Array
    """[outputs, inputs of a group, kernel...], as Conv has it. It is the file's until scaled."""
    bias: Array
    groups: int = 1
    folded: list[SourceNode] = field(default_factory=list)

    @property
    def output(self) -> str:
        return [self.node, *self.folded][-1].key

    @property
    def is_matrix(self) -> bool:
        return self.weight.ndim == 2

    @property
    def reads(self) -> Channels:
        return Channels(1 - self.weight.ndim, self.weight.shape[1] * self.groups)

    @property
    def writes(self) -> Channels:
        return Channels(1 - self.weight.ndim, len(self.weight))

    def along_inputs(self, values: Array) -> Array:
        """A value for each input channel, shaped to broadcast against the weight."""
        grouped = values.reshape(self.groups, -1)
        if self.groups > 1:
            grouped = np.repeat(grouped, len(self.weight) // self.groups, 0)
        return grouped.reshape(*grouped.shape, *[1] * (self.weight.ndim - 2))

    def along_outputs(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (self.weight.ndim - 1))

    def scale_outputs(self, factors: Array) -> None:
        self.weight = self.weight * self.along_outputs(factors).astype(FLOAT32)
        self.bias = self.bias * factors

    def as_rows(self, weight: Array) -> Array:
        """[outputs, terms], in the order in which kernels sum: by tap, and then by channel."""
        return channels_last(weight).reshape(len(weight), -1)

    def from_rows(self, rows: Array) -> Array:
        return channels_first(rows.reshape(channels_last(self.weight).shape))

    def compute(self, x: Array, weight: Array, bias: Array) -> Array:
        """Its result with another weight and bias."""
        x, weight, bias = (array.astype(FLOAT32, copy=False) for array in (x, weight, bias))
        if self.product is None:
            raise NotImplementedError("a transposed convolution")
        if self.is_matrix:
            return np.asarray(p.MATMUL.compute(x, weight.T) + bias)
        return np.asarray(p.CONV.compute(x, weight, bias, **self.product.attributes))


@dataclass(eq=False)
class Table:
    """An embedding table, and a node that picks rows of it."""

    node: SourceNode
    indices: str
    weight: Array


def read_table(node: SourceNode) -> Table | None:
    match = node.match(_LOOKUP)
    if match is None or (indices := node.name_of(match["indices"])) is None:
        return None
    table = np.asarray(match["table"].constant)
    if table.dtype not in WEIGHT_TYPES or table.ndim != 2 or table.size < _SMALLEST_TABLE:
        return None
    return Table(node, indices, table) if _is_finite(table) else None


def read_layer(
    node: SourceNode, excluded: Container[SourceNode], *, transposed: bool
) -> Layer | None:
    """None if the node has no product. `transposed` lets transposed convolutions be layers."""
    if node.origin.operator == "ConvTranspose":
        layer = _transposed_convolution(node) if transposed else None
    else:
        layer = _plain(node)
    if layer is None:
        return None
    tensors = node.network.tensors
    with np.errstate(all="ignore"):
        while (reader := node.network.only_reader(layer.output)) and reader not in excluded:
            source, steps = reader.trace(_AFFINE | _WIDENED)
            if not (steps and source is tensors[layer.output] and _fold(layer, steps)):
                break
            layer.folded.append(reader)
    if not (_is_finite(layer.weight) and _is_finite(layer.bias)):
        raise StaysFloatError("its weight or bias holds NaN or infinity")
    return layer


def _plain(node: SourceNode) -> Layer | None:
    op = next((op for op in node.ops if op.primitive in (p.CONV, p.MATMUL)), None)
    if op is None:
        return None
    if not _PRODUCT.match(op, node.uses) or op["x"].constant is not None:
        raise StaysFloatError("it does not multiply an activation by a stored weight")
    weight, x = _checked(op["w"].constant), _WIDENED.trace(op["x"], node.uses, 1)[0]
    if op.primitive is p.MATMUL:
        if weight.ndim != 2 or len(op["x"].shape or (0, 0)) < 2:
            raise StaysFloatError("it is not a product of rows and one matrix")
        weight = weight.T
    bias = op["bias"].constant if "bias" in op.operands else np.zeros(len(weight))
    source, steps = node.trace(_AFFINE | _WIDENED)
    if (name := node.name_of(x)) is None or source is not op.output:
        raise StaysFloatError("it is more than a product and a stored bias")
    if bias is not None:
        layer = Layer(node, name, op, weight, bias.astype(FLOAT64), op.attributes.get("group", 1))
        if _fold(layer, steps):
            return layer
    raise StaysFloatError("its bias is not one stored value for each channel")


def _transposed_convolution(node: SourceNode) -> Layer:
    x, *names = filter(None, node.proto.input)
    stored = [value.constant for value in map(node.network.tensors.get, names) if value]
    if not node.network.is_activation(x) or sum(s is not None for s in stored) < len(names):
        raise StaysFloatError("it does not multiply an activation by a stored weight")
    groups = next((each.i for each in node.proto.attribute if each.name == "group"), 1)
    weight = swap_channels(_checked(stored[0]), groups)
    bias = np.asarray(stored[1], FLOAT64) if stored[1:] else np.zeros(len(weight))
    return Layer(node, x, None, weight, bias, groups)


def swap_channels(weight: Array, groups: int) -> Array:
    """From ConvTranspose's layout to Conv's, or back."""
    swapped = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    return swapped.reshape(-1, *swapped.shape[2:])


def _checked(stored: Array | None) -> Array:
    weight = np.asarray(stored)
    if weight.dtype not in WEIGHT_TYPES:
        raise StaysFloatError(f"its weight is {weight.dtype}, not float32 or float16")
    if not weight.size:
        raise StaysFloatError("its sums are empty")
    return weight


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array.sum(dtype=FLOAT64)))  # which makes no copy


def _fold(layer: Layer, steps: list[Match]) -> bool:
    """Make the steps part of the layer, if each scales or shifts each channel by a constant."""
    if steps and steps[-1].root.output.dtype != layer.node.network.tensors[layer.input].dtype:
        return False
    gain, bias = np.ones(len(layer.bias)), layer.bias
    for step in steps:
        if "other" in step.values:
            if (values := _per_output(layer, step)) is None or not _is_finite(values):  # a mask
                return False
            primitive = step.root.primitive
            bias = primitive.compute(bias, values)
            gain = primitive.compute(gain, values) if primitive in (p.MUL, p.DIV) else gain
    if np.any(gain != 1):
        layer.scale_outputs(gain)
    layer.bias = bias
    return True


def _per_output(layer: Layer, step: Match) -> Array | None:
    """An operand that broadcasts against the layer's result, if it varies by channel only."""
    (axis, count), array = layer.writes, np.asarray(step["other"].constant, FLOAT64)
    if array.ndim > max(len(step["x"].shape or ()), layer.weight.ndim):
        return None
    if array.size == 1 or (array.ndim >= -axis and array.size == array.shape[axis] == count):
        return np.broadcast_to(array.ravel(), count)
    return None
