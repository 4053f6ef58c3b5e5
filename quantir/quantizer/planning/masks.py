"""Finds the masks of attention, so that they stay out of the scores' range.

A softmax gives nothing to a score that is far below the others, however far. So a mask need only
take a score to the lowest code, and that code need only lie a margin below the real scores.
"""

import math
from collections import defaultdict

import numpy as np

from quantir.quantizer.calibration.statistics import MASKED
from quantir.quantizer.planning.network import SourceNode
from quantir.quantizer.planning.steps import Role, StaticPlan, Step, factor_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.patterns import constant, operation
from quantir.runtime.ir.primitive import Trait

_OPEN_ROW = 4096  # the longest that `lower` takes without knowing its length
_JOIN = operation([p.ADD, p.WHERE]) | p.SUB("x", constant())


def row_length(node: SourceNode) -> int | None:
    """If the node is a softmax."""
    if (match := node.match(p.SOFTMAX("x", log=False))) is None:
        return None
    length = match["x"].dim(match.root.attributes["axis"])
    return max(length, 1) if isinstance(length, int) else _OPEN_ROW


class Masking:
    def __init__(self, plan: StaticPlan) -> None:
        self._plan, self._products = plan, _after_products(plan)
        self.margins: dict[str, float] = {}
        """For each tensor of masked scores, how far its codes must reach below the real ones."""
        self.masks: dict[str, set[str]] = defaultdict(set)
        """Each with the masked scores that it goes into. It may hold a bias too."""
        self.shared: list[tuple[str, str]] = []
        """The scores before and after a mask. With one scale they are rounded only once."""
        for step in plan.steps.values():
            if step.inputs and (length := row_length(step.node)):
                # A whole row of masked scores then has less than one step of the result.
                self._is_masked(step.inputs[0], math.log(256 * length))
        self.flags = self._flags()
        """What masks are computed from, and integers as floats. Whole numbers must stay exact."""

    @property
    def masked(self) -> set[str]:
        return {*self.margins, *self.masks}

    def _is_masked(self, name: str, margin: float) -> bool:
        step, plan = self._plan.makers.get(name), self._plan
        if step is None or plan.value_readers(name)[1:] or name in plan.network.outputs:
            return False
        if step.kind is Role.FUNCTION:
            factor = math.prod(factor_of(node) or 0 for node in step.nodes)
            found = bool(factor) and self._is_masked(step.inputs[0], margin / factor)
        elif _passes_on(step):
            scores = [x for x in step.inputs if x in self._products] or step.inputs[:1]
            masks = [x for x in step.inputs if x not in scores and self._add_mask(x, name)]
            earlier = [x for x in scores if self._is_masked(x, margin)]
            if found := bool(masks or earlier or _stores_mask(step.node)):
                self.shared += [(x, name) for x in scores]
        else:
            return False
        if found:
            self.margins[name] = margin
        return found

    def _add_mask(self, name: str, scores: str) -> bool:
        """Unless something else needs its values."""
        plan = self._plan
        readers = map(plan.steps.get, plan.value_readers(name))
        if name in plan.network.outputs or not all(x and _passes_on(x) for x in readers):
            return False
        self.masks[name].add(scores)
        if (step := plan.makers.get(name)) and _passes_on(step):
            for source in step.inputs:
                self._add_mask(source, scores)
        return True

    def _flags(self) -> set[str]:
        network, masked, before = self._plan.network, self.masked, set[str]()
        for node in reversed(network.nodes):
            if node.key in masked or (node.key in before and not node.reads_only_sizes):
                before.update(x for x in node.proto.input if x not in self._products)
        before -= {layer.input for layer in self._plan.layers.values()}
        for name, step in self._plan.makers.items():
            if (cast := step.node.match(p.CAST("x"))) and not is_float(cast["x"].dtype):
                before.add(name)
        return set(filter(network.is_activation, before)) - masked - {x for x, _ in self.shared}


def _passes_on(step: Step) -> bool:
    """Whether a very low input gives a very low result."""
    joins = step.kind in (Role.ADD, Role.OTHER) and step.node.match(_JOIN)
    return bool(joins) or step.kind in (Role.SELECTION, Role.CONCAT)


def _stores_mask(node: SourceNode) -> bool:
    if (match := node.match(_JOIN)) is None:
        return False
    stored = [x.constant for x in match.root.inputs if x.constant is not None]
    numbers = [x.astype(float) for x in stored if x.size and is_float(x.dtype)]
    if match.root.primitive is p.WHERE:
        return any(x.min() < MASKED for x in numbers)
    return any(np.min(x) < np.max(x) + MASKED for x in numbers)


def _after_products(plan: StaticPlan) -> set[str]:
    found: set[str] = set()
    for node in plan.network.nodes:
        multiplies = any(Trait.PRODUCT in op.primitive.traits for op in node.ops)
        if multiplies or not found.isdisjoint(node.proto.input):
            found.update(filter(plan.network.is_activation, node.proto.output))
    return found
