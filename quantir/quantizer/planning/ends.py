"""Keeps a quiet part of an output, such as scores beside boxes, from taking a loud part's scale."""

from collections.abc import Mapping

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.steps import StaticPlan
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, is_float
from quantir.runtime.ir.primitive import Trait

_UNEVEN = 16  # a part that is so much smaller is left with 4 bits
_NOTABLE = 1 / 16  # of a layer's channels. Among many, a few may rightly carry next to nothing


def uneven_layers(plan: StaticPlan) -> dict[str, Layer]:
    """The last layers whose channels differ much, by their results. None has a Relu or a Clip."""
    ends = {name for node in _last_moves(plan) for name in node.proto.input} | _free_outputs(plan)
    last = (x for x in plan.layers.values() if x.product and x.output in ends & plan.coded)
    return {layer.output: layer for layer in last if _has_quiet_channels(layer)}


def with_parts_apart(plan: StaticPlan, ranges: Mapping[str, Range], *, coded: bool) -> StaticPlan:
    """Uneven parts are dequantized before they are joined or moved to an output.

    An uneven layer gives floats, unless its result must stay `coded`.
    """
    layers = uneven_layers(plan)
    apart, floats = set(layers), {}
    for node in _last_moves(plan):
        if not apart.isdisjoint(node.proto.input) or _joins_uneven_parts(node, ranges):
            apart.update(node.proto.output)
            floats[node] = "the parts of an output have very different ranges"
    return plan.without(floats, apart - layers.keys() if coded else apart)


def _free_outputs(plan: StaticPlan) -> set[str]:
    """A state has one scale."""
    return set(plan.network.outputs).difference(*plan.shared)


def _last_moves(plan: StaticPlan) -> list[SourceNode]:
    """The nodes that only carry values to the outputs."""
    network, ends, found = plan.network, _free_outputs(plan), []
    for node in reversed(network.nodes):
        moves = (Trait.MOVES in op.primitive.traits for op in node.ops if is_float(op.output.dtype))
        if (
            network.is_activation(node.key)
            and not ends.isdisjoint(node.proto.output)
            and all(moves)
        ):
            ends.update(node.proto.input)
            found.append(node)
    return found[::-1]


def _has_quiet_channels(layer: Layer) -> bool:
    rows = layer.weight.reshape(len(layer.weight), -1).astype(FLOAT32, copy=False)
    sizes = np.linalg.norm(rows, axis=1) + np.abs(layer.bias)
    return bool(np.mean((sizes > 0) & (sizes * _UNEVEN < sizes.max())) >= _NOTABLE)


def _joins_uneven_parts(node: SourceNode, ranges: Mapping[str, Range]) -> bool:
    seen = [ranges[name] for name in (node.key, *node.proto.input) if name in ranges]
    sizes = [size for each in seen if (size := max(each.high.max(), -each.low.min()))]
    return bool(node.match(p.CONCAT()) and sizes and min(sizes) * _UNEVEN < max(sizes))
