"""Finds the masks of attention, so that they stay out of the scores' range.

A softmax gives nothing to a score that is far below its row's greatest, however far. So its input's
codes need only reach a margin below the real scores, and each tensor that leads there need only
reach what takes a score so low. That holds for any addend, so one that is no mask loses only a bit.
A maximum and an ArgMax count as softmaxes here.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from quantir.quantizer.calibration.ranges import Range
from quantir.quantizer.calibration.statistics import FILL_LEVEL, NO_SHARE, Masked
from quantir.quantizer.planning.fills import has_huge_factor
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.steps import Role, read_step
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import constant, operation
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.passes.qdq.quantized import CLAMP
from quantir.runtime.primitives.fixed_point.softmax import SHORT_ROW

_JOIN = operation([p.ADD, p.SUB, p.WHERE])
_SCALING = operation([p.MUL, p.DIV], "x", constant("factor"))
_LESS_GREATEST = p.SUB(
    "x", p.REDUCE("x", constant("axes"), kind=p.Reduction.MAX, keepdims=True)
).shared()
_TOP = (
    p.SOFTMAX("x", log=False)
    | p.ARG_EXTREME("x", largest=True)
    | p.REDUCE("x", constant(), kind=p.Reduction.MAX)
    | p.MAX_POOL("x")
)
_MARGIN = 1 / 16  # of the scores' range, so that the lowest does not tie with a masked one


def row_length(node: SourceNode) -> int | None:
    """If the node is a softmax."""
    if (match := node.match(p.SOFTMAX("x", log=False))) is None:
        return None
    length = match["x"].dim(match.root.attributes["axis"])
    # `lower` takes no longer row without knowing its length.
    return max(length, 1) if isinstance(length, int) else SHORT_ROW


def _rows_read(node: SourceNode) -> tuple[str, dict[int, float]] | None:
    """What it takes the top of, and along each axis how far below that a score stops counting."""
    if (match := node.match(_TOP)) is None or not (name := node.name_of(x := match["x"])):
        return None
    op, axes = match.root, list[int]()
    if length := row_length(node):  # a whole row of masked scores then has less than one step
        return name, {op.attributes["axis"]: math.log(256 * length)}
    if op.primitive is p.ARG_EXTREME:
        axes += [op.attributes["axis"]]
    elif op.primitive is p.REDUCE:
        axes += op["axes"].ints() or ()
    elif op.output.shape and set(op.output.shape[2:]) == {1}:
        axes += range(2, x.rank)
    return (name, dict.fromkeys(axes, 0.0)) if axes and is_float(x.dtype) else None


class _Way(NamedTuple):
    """How a tensor goes into a `result`: times at least `factor`, and with `other` added."""

    result: str
    factor: float = 1
    other: str = ""
    other_sign: int = 1


class Masking:
    """It follows from the model alone, whichever nodes stay in floats."""

    def __init__(self, network: Network) -> None:
        self._network, self.products = network, _after_products(network)
        self._rows: dict[str, dict[int, float]] = defaultdict(dict)
        """The axes along which softmaxes read a tensor, with their margins."""
        self._ways: dict[str, list[_Way]] = defaultdict(list)
        self._signs: dict[str, int] = {}
        """Of the tensors that lead to softmaxes alone. It is -1 for one that is subtracted."""
        self.masks: set[str] = set()
        self.masked: dict[str, Masked] = {}
        """The masks, and the scores after them."""
        self.shared: list[tuple[str, str]] = []
        """The scores before and after a mask. With one scale they are rounded only once."""
        self._follow_back()
        self._find_masks()
        self._follow_masks()
        tops = (
            (x.key, x.proto.input[0]) for x in network.nodes if _rows_read(x) and not row_length(x)
        )
        self.maxima = {name: terms for name, terms in tops if terms in self.masked}
        """Each with the masked tensor that it may be any one element of."""
        self.infinite = _masked_by_infinity(network, self.masked)

    @property
    def measured(self) -> list[str]:
        """The tensors whose ranges `depth` needs."""
        others = (way.other for name in self.masked for way in self._ways[name])
        addends = filter(self._network.is_activation, others)
        return [*addends, *(name for name, masked in self.masked.items() if masked.axes)]

    def widened_with(self, wide: set[str]) -> set[str]:
        """All that leads to a softmax gets 16 bits if its scores have them."""
        ends = set[str]().union(*map(self._ends, wide & self.masked.keys() - self.masks))
        return {name for name in self.masked if not ends.isdisjoint(self._ends(name))}

    def _ends(self, name: str) -> set[str]:
        later = (self._ends(way.result) for way in self._ways[name])
        return ({name} if self._rows[name] else set()).union(*later)

    def depth(self, name: str, seen: Mapping[str, Range]) -> float:
        """How far from 0 a masked tensor's codes must reach."""
        depths = []
        for margin in self._rows[name].values():
            low, high = float(seen[name].low.min(initial=0)), float(seen[name].high.max(initial=0))
            depths.append((margin or _MARGIN * (high - low)) - low)
        for result, factor, other, other_sign in self._ways[name]:
            depth, rise = self.depth(result, seen) / abs(factor), 0.0
            if other:
                stored = self._network.tensors[other].constant
                values = seen[other].channels() if stored is None else stored
                rise = float(np.max(values * other_sign * self._signs[result], initial=0))
            if other in self.products and name in self.masks:
                # It must take the scores' highest code to their lowest, and they may be symmetric.
                depth = rise = max(depth, rise)
            depths.append(depth + rise)
        return max(depths)

    def _follow_back(self) -> None:
        """From each softmax, as far as nothing else needs a tensor's values."""
        network, followed = self._network, defaultdict[str, set[SourceNode]](set)
        makers = {node.key: node for node in network.nodes}
        for node in reversed(network.nodes):
            found: dict[str, _Way | None] = {}
            if read := _rows_read(node):
                name, rows = read
                for axis, margin in rows.items():
                    self._rows[name][axis] = max(margin, self._rows[name].get(axis, 0))
                found[name] = None
            elif node.key in self._signs and self._subtracts_greatest(node):
                name, greatest = node.proto.input
                self._rows[name] |= self._rows[node.key]
                followed[name].add(makers[greatest])
                found = {name: None, greatest: _Way(name)}
            elif node.key in self._signs:
                found |= self._ways_through(node)
            for name, way in found.items():
                followed[name].add(node)
                self._ways[name] += [way] if way else []
            for name in found:
                ways = self._ways[name]
                signs = {int(np.sign(x.factor)) * self._signs.get(x.result, 1) for x in ways}
                signs |= {1} if self._rows[name] else set()
                readers = {x for x in network.readers[name] if not x.reads_only_sizes}
                if len(signs) == 1 and readers <= followed[name] and name not in network.outputs:
                    self._signs[name] = signs.pop()

    def _subtracts_greatest(self, node: SourceNode) -> bool:
        """Of each row that a softmax then reads, which changes nothing."""
        network, rows = self._network, self._rows[node.key]
        match = _LESS_GREATEST.match(node.ops[0], network.uses) if len(node.ops) == 1 else None
        if not (match and match["x"].shape and network.only_reader(node.proto.input[1])):
            return False
        axes, rank = match["axes"].ints() or (), match["x"].rank
        is_alike = {axis % rank for axis in axes} == {axis % rank for axis in rows}
        return bool(rows) and is_alike and not self._ways[node.key]

    def _ways_through(self, node: SourceNode) -> dict[str, _Way]:
        """For the inputs of which a very low value gives a very low result, or a very high one."""
        result, (source, clamps) = node.key, node.trace(CLAMP)
        ways: dict[Value | None, _Way] = {}
        if (step := read_step(node)) and step.kind in (Role.SELECTION, Role.CONCAT):
            return dict.fromkeys(filter(self._network.is_activation, step.inputs), _Way(result))
        if clamps:
            ways[source] = _Way(result)
        elif match := node.match(_SCALING):
            stored = np.asarray(match["factor"].constant)
            least, most = float(stored.min(initial=np.inf)), float(stored.max(initial=0))
            if 0 < least <= most < np.inf:
                factor = least if match.root.primitive is p.MUL else 1 / most
                ways[match["x"]] = _Way(result, factor)
        elif match := node.match(_JOIN):
            *_, x, y = match.root.inputs
            sign = -1 if match.root.primitive is p.SUB else 1
            if match.root.primitive is p.WHERE:
                ways = dict.fromkeys((x, y), _Way(result))
            elif x is not y and (first := node.name_of(x)) and (second := node.name_of(y)):
                ways[x] = _Way(result, 1, second, sign)
                if sign > 0 or (x.constant is None and second not in self.products):
                    ways[y] = _Way(result, sign, first)
        names = {node.name_of(value) or "": way for value, way in ways.items()}
        return {name: way for name, way in names.items() if self._network.is_activation(name)}

    def _find_masks(self) -> None:
        """What is joined to another activation, and comes from no product."""
        joins = (names for names in map(self._activations, self._network.nodes) if names[1:])
        joined = (name for names in joins for name in names)
        waiting = [x for x in joined if x in self._signs and x not in self.products]
        makers = {node.key: node for node in self._network.nodes}
        while waiting:
            self.masks.add(name := waiting.pop())
            for source in self._activations(makers[name]) if name in makers else ():
                # Before a large factor are flags, which keep their own values.
                if source in self._signs and self._factor(source, name) <= 1:
                    waiting.append(source)

    def _follow_masks(self) -> None:
        levels = dict.fromkeys(self.masks, FILL_LEVEL)
        for node in (x for x in self._network.nodes if x.key in self._signs):
            inputs = self._activations(node)
            scaled = [levels[x] * self._factor(x, node.key) for x in inputs if x in levels]
            if scaled or _stores_mask(node):
                levels[node.key] = max([FILL_LEVEL, *scaled])
                scores = [x for x in inputs if x in self.products] or inputs[:1]
                if node.key not in self.masks and not node.match(_SCALING):
                    self.shared += [(x, node.key) for x in scores]
        for name in filter(levels.__contains__, self._signs):
            self.masked[name] = Masked(tuple(self._rows[name]), self._signs[name], levels[name])

    def _activations(self, node: SourceNode) -> list[str]:
        return list(filter(self._network.is_activation, node.proto.input))

    def _factor(self, name: str, result: str) -> float:
        return next((abs(way.factor) for way in self._ways[name] if way.result == result), 1)


def _stores_mask(node: SourceNode) -> bool:
    if (match := node.match(_JOIN)) is None:
        return False
    stored = [x.constant for x in match.root.inputs if x.constant is not None]
    numbers = [x.astype(float) for x in stored if x.size and is_float(x.dtype)]
    if match.root.primitive is p.WHERE:
        return any(x.min() < -NO_SHARE for x in numbers)
    return any(np.min(x) < np.max(x) - NO_SHARE for x in numbers)


def _masked_by_infinity(network: Network, masked: Collection[str]) -> set[str]:
    """Those in which the data may make a whole row -inf, and which no finite mask is part of."""
    infinite, finite = set[str](), set[str]()
    for node in (x for x in network.nodes if x.key in masked):
        read, match = node.proto.input, node.match(_JOIN)
        stored = [x.constant for x in (match.root.inputs if match else ()) if is_float(x.dtype)]
        if match and any(x is not None and np.isinf(x).any() for x in stored):
            if match.root.primitive is p.WHERE and match.root.inputs[0].constant is None:
                infinite.add(node.key)
        elif _stores_mask(node) or has_huge_factor(node) or node.trace(CLAMP)[1]:
            finite.add(node.key)
        for found in (infinite, finite):
            found.update([] if found.isdisjoint(read) else [node.key])
    return infinite - finite


def _after_products(network: Network) -> set[str]:
    """A huge factor makes a mask of whatever it multiplies."""
    found: set[str] = set()
    for node in network.nodes:
        multiplies = any(Trait.PRODUCT in op.primitive.traits for op in node.ops)
        if multiplies or not (found.isdisjoint(node.proto.input) or has_huge_factor(node)):
            found.update(filter(network.is_activation, node.proto.output))
    return found
