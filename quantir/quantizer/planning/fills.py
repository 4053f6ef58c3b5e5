"""Refuses a mask or a state that calibration has not seen at work, unless `Masking` has it.

No range has room for it then, so it would be lost without a sign.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import Array, is_float
from quantir.runtime.ir.patterns import constant, operation
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import needed_ops

_HUGE = 100  # the mildest mask in use
_BOUNDING = [p.REDUCE, p.MAX_POOL, p.EXP, p.SIGMOID, p.TANH]
_ENDS = p.SOFTMAX("x", log=False) | operation(Trait.PRODUCT) | operation(_BOUNDING)
_JOIN = operation([p.ADD, p.SUB, p.MUL])


class Fill(NamedTuple):
    name: str
    """Of the tensor that shows whether it was at work."""
    nodes: list[SourceNode]
    """The node that brings the values in, and those that they reach."""
    number: float | None
    """The size of what a Where fills in. None for a huge factor, and 0 if `name` is only read."""
    inputs: Collection[str] = ()
    """It is no mask and no state if one of these float inputs varied."""

    def is_huge(self, seen: Mapping[str, Range]) -> bool:
        entry = seen.get(self.name)
        return bool(self.number != 0 and entry and np.abs(entry.channels()).max() >= _HUGE)

    @property
    def remedy(self) -> str:
        labels = ", ".join(dict.fromkeys(f"'{node.label}'" for node in self.nodes))
        return f"exclude {labels} to leave them in floats"

    def fault(self, seen: Mapping[str, Range]) -> str:
        """Why the ranges would lose it, if they would."""
        if (entry := seen.get(self.name)) is None:
            return ""
        if any(np.ptp(_extremes(seen[name])) for name in self.inputs if name in seen):
            return ""
        low, high, first = _extremes(entry).min(), _extremes(entry).max(), self.nodes[0].origin
        if self.number == 0 == low == high:
            return (
                f"{first} reads {self.name!r}, which was only ever 0 in calibration and so has no"
                f" range. Give data in which it varies, or a stream's `states`, or {self.remedy}"
            )
        if low == high if self.number is None else self.number > 2 * max(-low, high):
            return (
                f"{first} makes a mask that the ranges have no room for, and that does not just"
                f" lead to a softmax or a maximum. Give data that it masks, or {self.remedy}"
            )
        return ""


def _extremes(entry: Range) -> Array:
    """Before any clipping, if they are known."""
    return entry.channels() if entry.extremes is None else entry.extremes


def has_huge_factor(node: SourceNode) -> bool:
    match = node.match(p.MUL("x", constant("factor")))
    return bool(match and np.abs(np.asarray(match["factor"].constant)).max(initial=0) >= _HUGE)


def find_fills(
    network: Network, plain: Collection[str], raw: Mapping[str, Collection[str]]
) -> list[Fill]:
    """Those that reach one of the tensors whose scale follows from their `plain` range.

    Of the tensors that are always 0, only `raw` ones count. Others may be idle features.
    """
    found = []
    for first in (node for node in network.nodes if network.is_activation(node.key)):
        if not (sources := list(_sources(first, raw))):
            continue
        nodes, reached = [first], {first.key}
        for node in network.nodes:
            if not (reached.isdisjoint(node.proto.input) or node.reads_only_sizes):
                nodes.append(node)
                if not node.match(_ENDS):
                    reached.update(filter(network.is_activation, node.proto.output))
        if not reached.isdisjoint(plain):
            found += [each._replace(nodes=nodes) for each in sources]
    return found


def _sources(node: SourceNode, raw: Mapping[str, Collection[str]]) -> Iterator[Fill]:
    network = node.network

    def floats_before(name: str) -> list[str]:
        """None for a part of an input, or for a test for equality, which may find padding."""
        ops = needed_ops(network.graph.ops, [network.tensors[name]])
        moved = all(Trait.MOVES in op.primitive.traits for op in ops if is_float(op.output.dtype))
        if any(op.primitive is p.EQUAL for op in ops) or (moved and network.is_activation(name)):
            return []
        return sorted(filter(network.is_activation, raw[name]))

    if has_huge_factor(node):
        yield Fill(node.key, [], None)
    elif (number := _stored_choice(node)) >= _HUGE:
        yield Fill(node.key, [], number)
    elif number and (condition := node.proto.input[0]) in raw:
        yield Fill(node.key, [], number, floats_before(condition))
    names = set(filter(network.is_activation, node.proto.input))
    is_product = any(Trait.PRODUCT in op.primitive.traits for op in node.ops)
    if is_product or (len(names) > 1 and node.match(_JOIN)):
        yield from (Fill(name, [], 0, floats_before(name)) for name in sorted(names & raw.keys()))


def _stored_choice(node: SourceNode) -> float:
    """The size of what a Where fills in, unless the values that it replaces decide, as for NaN."""
    if (match := node.match(p.WHERE())) is None or match.root.inputs[0].constant is not None:
        return 0
    condition, *choices = match.root.inputs
    sizes = (np.abs(x.constant).max(initial=0) for x in choices if x.constant is not None)
    if not (size := float(max(sizes, default=0))):
        return 0
    read = {x for op in needed_ops(node.network.graph.ops, [condition]) for x in op.inputs}
    return 0 if any(x in read for x in choices if x.constant is None) else size
