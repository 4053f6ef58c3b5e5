"""Refuses a mask that leads to more than softmaxes, if calibration has not seen it at work.

No range has room for it then, so it would be lost without a sign.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.runtime import primitives as p
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.patterns import constant, operation
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import needed_ops

_HUGE = 100  # the mildest mask in use
_BOUNDING = [p.REDUCE, p.EXP, p.SIGMOID, p.TANH]
_ENDS = p.SOFTMAX("x", log=False) | operation(Trait.PRODUCT) | operation(_BOUNDING)


class Fill(NamedTuple):
    nodes: list[SourceNode]
    """The node that makes the huge values, and those that they reach."""
    number: float | None
    """The size of what is filled in. None if the node multiplies."""

    def check(self, seen: Mapping[str, Range]) -> None:
        if (entry := seen.get(self.nodes[0].key)) is None:
            return
        size = max(-entry.low.min(), entry.high.max())
        is_constant = np.ptp(entry.channels()) == 0
        if is_constant if self.number is None else size < self.number / 2:
            labels = ", ".join(dict.fromkeys(f"'{node.label}'" for node in self.nodes))
            raise UnsupportedError(
                f"{self.nodes[0].origin} makes a mask that the ranges have no room for, and that"
                f" does not just lead to a softmax. Exclude {labels} to leave them in floats"
            )


def has_huge_factor(node: SourceNode) -> bool:
    match = node.match(p.MUL("x", constant("factor")))
    return bool(match and np.abs(np.asarray(match["factor"].constant)).max(initial=0) >= _HUGE)


def find_fills(network: Network, plain: Collection[str]) -> list[Fill]:
    """Those that reach one of the tensors whose scale follows from their `plain` range."""
    found = []
    for first in (node for node in network.nodes if network.is_activation(node.key)):
        if (number := _huge_choice(first)) is None and not has_huge_factor(first):
            continue
        nodes, reached = [first], {first.key}
        for node in network.nodes:
            if not (reached.isdisjoint(node.proto.input) or node.reads_only_sizes):
                nodes.append(node)
                if not node.match(_ENDS):
                    reached.update(filter(network.is_activation, node.proto.output))
        if not reached.isdisjoint(plain):
            found.append(Fill(nodes, number))
    return found


def _huge_choice(node: SourceNode) -> float | None:
    """What a Where fills in, unless the values that it replaces decide that, as for a NaN."""
    if (match := node.match(p.WHERE())) is None or match.root.inputs[0].constant is not None:
        return None
    condition, *choices = match.root.inputs
    sizes = (np.abs(x.constant).max(initial=0) for x in choices if x.constant is not None)
    if (size := float(max(sizes, default=0))) < _HUGE:
        return None
    read = {x for op in needed_ops(node.network.graph.ops, [condition]) for x in op.inputs}
    return None if any(x in read for x in choices if x.constant is None) else size
