"""Which axis of a tensor holds its channels."""

from collections import defaultdict
from typing import NamedTuple

import onnx

from quantir.quantizer.network import Network, attribute, operator
from quantir.runtime.ir.graph import Value

PRODUCTS = ("Conv", "Gemm", "MatMul")
_MIXING = (*PRODUCTS, "Reshape", "Transpose")  # an axis of their result is not the same axis


class Channels(NamedTuple):
    axis: int
    """Counted from the end, as broadcasting does."""
    size: int


def find_channels(network: Network) -> dict[str, Channels]:
    """The axis that a consumer sums over, or else the one that a producer made, or else axis 1.

    An axis counts only if its size is fixed. Tensors without one are left out.
    """
    tensors = network.tensors
    wishes: dict[str, set[Channels | None]] = defaultdict(set)
    for node in reversed(network.nodes):
        if operator(node) in PRODUCTS:
            wishes[node.input[0]].add(_summed(network, node))
    direct = set(wishes)
    for node in reversed(network.nodes):
        for source, result in _passages(network, node):
            if source not in direct:
                wishes[source] |= {c for c in wishes[result] if c and _has(tensors[source], c)}
    for node in network.nodes:
        if operator(node) in PRODUCTS and not wishes[node.output[0]]:
            wishes[node.output[0]].add(_made(network, node))
        for source, result in _passages(network, node):
            if not wishes[result]:
                wishes[result] |= {c for c in wishes[source] if c and _has(tensors[result], c)}
    found = {}
    for name in filter(network.is_activation, tensors):
        if options := list(filter(None, wishes[name] or [_along(tensors[name], 1)])):
            found[name] = min(options)  # whichever node came first
    return found


def _along(value: Value, axis: int) -> Channels | None:
    shape = value.shape or ()
    if not -len(shape) <= axis < len(shape) or not isinstance(size := shape[axis], int):
        return None
    return Channels(axis % len(shape) - len(shape), size)


def _has(value: Value, channels: Channels) -> bool:
    return _along(value, channels.axis) == channels


def _passages(network: Network, node: onnx.NodeProto) -> list[tuple[str, str]]:
    """The pairs of an input and the result between which an axis keeps its meaning."""
    if operator(node) in _MIXING or not node.output or not network.is_activation(node.output[0]):
        return []
    rank = len(network.tensors[node.output[0]].shape or ())
    sources = filter(network.is_activation, node.input)
    return [(x, node.output[0]) for x in sources if len(network.tensors[x].shape or ()) == rank]


def _summed(network: Network, node: onnx.NodeProto) -> Channels | None:
    """The weight often tells the size where the input's own type does not."""
    x, weight = (network.tensors[name] for name in node.input[:2])
    if node.op_type == "Conv":
        inner = _along(weight, 1)
        groups = attribute(node, "group", 1)
        return Channels(inner.axis, inner.size * groups) if inner else _along(x, 1)
    axis = -2 if attribute(node, "transA") else -1
    inner = _along(weight, -1 if attribute(node, "transB") else -2)
    return Channels(axis, inner.size) if inner else _along(x, axis)


def _made(network: Network, node: onnx.NodeProto) -> Channels | None:
    return _along(network.tensors[node.output[0]], 1 if node.op_type == "Conv" else -1)
