"""Decides which nodes compute on codes, and so which tensors get a scale. It needs no data."""

import math
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

import numpy as np

from quantir.quantizer.planning.layers import Layer, StaysFloatError
from quantir.quantizer.planning.network import Network, SourceNode
from quantir.quantizer.planning.plan import Plan
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, constant, operation, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import normalize_axes
from quantir.runtime.passes.qdq.quantized import CLAMP


class Role(StrEnum):
    """Where it is an operator's name, `align` takes that, and a QLinear operator ends in it."""

    ADD = "Add"
    AVERAGE_POOL = "AveragePool"
    CONCAT = "Concat"
    GLOBAL_AVERAGE_POOL = "GlobalAveragePool"
    MAX_POOL = "MaxPool"
    MUL = "Mul"
    LAYER = "layer"
    SELECTION = "selection"
    RECTIFIER = "rectifier"
    FUNCTION = "function of one tensor"
    NORMALIZATION = "normalization"
    PRODUCT = "product of two activations"
    OTHER = "other"


POOLS = (Role.AVERAGE_POOL, Role.GLOBAL_AVERAGE_POOL, Role.MAX_POOL)
COPIES = (Role.SELECTION, Role.CONCAT, Role.MAX_POOL)
"""With one scale on both sides, these only select codes."""
_JOINS = (Role.ADD, Role.CONCAT, Role.MUL)
_SELECTION = operation(Trait.SELECTS, "x")


def _has_qlinear_form(match: Match) -> bool:
    """QLinearAveragePool has no dilations, and counts an overhang that AveragePool does not."""
    window, count_pads = (match.root.attributes[name] for name in ("window", "count_pads"))
    return not (window.ceil_mode and count_pads) and set(window.dilations) == {1}


def _is_spatial_mean(match: Match) -> bool:
    x, axes = match["x"], match.root.operands.get("axes")
    listed = axes.ints() if axes and x.shape else None
    is_mean = match.root.attributes["kind"] is p.Reduction.MEAN
    return bool(is_mean and listed and {*normalize_axes(listed, x.rank)} == {*range(2, x.rank)})


_PATTERNS = {
    Role.ADD: p.ADD(),
    Role.AVERAGE_POOL: p.AVERAGE_POOL().where(_has_qlinear_form, "its windows are unusual"),
    Role.CONCAT: p.CONCAT(),
    Role.GLOBAL_AVERAGE_POOL: p.REDUCE("x").where(_is_spatial_mean, "it is another reduction"),
    Role.MAX_POOL: p.MAX_POOL(),
    Role.MUL: p.MUL(),
}
_RECTIFIER = p.MAX("x", 0) | p.WHERE(p.LESS("x", 0), p.MUL("x", scalar()), "x")
_SCALING = operation([p.MUL, p.DIV], "x", scalar("factor", rank=8))


@dataclass(eq=False)
class Step:
    """A node that reads codes, with the clamps that follow it."""

    node: SourceNode
    kind: Role
    inputs: list[str]
    ops: list[Op] = field(default_factory=list)
    """Those that the codes pass through."""
    layer: Layer | None = None
    before: list[SourceNode] = field(default_factory=list)
    """Nodes between the inputs and `node`, whose results get no scale."""
    clamps: list[SourceNode] = field(default_factory=list)
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def nodes(self) -> list[SourceNode]:
        return [*self.before, self.node]

    @property
    def unclamped(self) -> str:
        return self.layer.output if self.layer else self.node.key

    @property
    def output(self) -> str:
        return self.clamps[-1].key if self.clamps else self.unclamped

    @property
    def keeps_ratios(self) -> bool:
        """Whether multiplying a channel before it is the same as multiplying it after."""
        return self.kind in (*COPIES, *POOLS, Role.ADD, Role.RECTIFIER)


def read_step(node: SourceNode) -> Step | None:
    """What the node would be on codes, if it is one of the kinds that runtimes compute so."""
    source, moves = node.trace(_SELECTION)
    if (name := node.name_of(source)) and node.network.is_activation(name):
        return Step(node, Role.SELECTION, [name], [move.root for move in moves])
    if (match := node.match(_RECTIFIER)) and (name := node.name_of(match["x"])):
        return Step(node, Role.RECTIFIER, [name], [match.root])
    for kind, pattern in _PATTERNS.items():
        if match := node.match(pattern):
            operands = match.root.inputs if kind in _JOINS else match.root.inputs[:1]
            names = [name for name in map(node.name_of, operands) if name]
            read = node.proto.input if kind in _JOINS else node.proto.input[:1]
            if names == list(read):  # HardSwish, say, only ends in a multiplication
                whole = len(names) == len(operands)
                return Step(node, kind if whole else Role.OTHER, names, [match.root])
    return None


def factor_of(node: SourceNode) -> float | None:
    """The positive number that the node multiplies by, if it does nothing else."""
    match = node.match(_SCALING)
    if match is None or not node.name_of(match["x"]) or match["x"].shape != match.root.output.shape:
        return None
    number = float(match["factor"].scalar() or 0)
    if not 0 < number < math.inf:
        return None
    return number if match.root.primitive is p.MUL else 1 / number


def looked_up(node: SourceNode) -> Array | None:
    """The stored numbers that it picks from, as an embedding does."""
    match = node.match(p.GATHER(constant("table")))
    table = match["table"].constant if match else None
    return table if table is not None and table.size and np.isfinite(table).all() else None


class StaticPlan(Plan):
    """Only a layer is worth quantizing a tensor for. Other nodes use the codes there are."""

    def __init__(
        self, network: Network, excluded: Mapping[SourceNode, str], *, transposed: bool = False
    ) -> None:
        super().__init__(network, excluded, transposed=transposed)
        self.steps: dict[SourceNode, Step] = {}
        self.coded: set[str] = set()
        """Tensors that a step makes as codes. A float node that reads one dequantizes it."""
        self.makers: dict[str, Step] = {}
        """By their outputs."""
        self.decisions: dict[SourceNode, list[str]] = {}
        """Nodes that make integers or truth values from codes, with the tensors that they read."""
        self.shared: list[tuple[str, str]] = []
        """Pairs of tensors that must have one scale, though no step copies their codes."""
        self.unrounded: set[str] = set()
        """Tensors whose codes add no noise."""
        self._layer_inputs = {layer.input for layer in self.layers.values()}
        for node in network.nodes:
            if node not in self.absorbed and node not in excluded:
                try:
                    self._place(node)
                except StaysFloatError as reason:
                    self._reasons.setdefault(node, str(reason))

    @property
    def quantized(self) -> list[str]:
        """The tensors that get a scale."""
        read = (step.inputs for step in self.steps.values())
        return sorted(self.coded.union(*read, *self.decisions.values()))

    def without(self, moves: Mapping[SourceNode, str], codes: set[str]) -> Self:
        """With some nodes that only move values, each for a reason, and some results in floats."""
        plan = copy(self)
        plan.steps = {node: step for node, step in self.steps.items() if node not in moves}
        plan.coded, plan._reasons = self.coded - codes, {**moves, **self._reasons}
        return plan

    def value_readers(self, name: str) -> list[SourceNode]:
        """Those that read more of a tensor than its shape."""
        return [node for node in self.network.readers[name] if not node.reads_only_sizes]

    def result_of(self, layer: Layer) -> str:
        return self.steps[layer.node].output

    def quantized_nodes(self) -> list[SourceNode]:
        return [node for node in self.network.nodes if node in self.steps or node in self.tables]

    def _place(self, node: SourceNode) -> None:
        if layer := self.layers.get(node):
            step = self._clamped(Step(node, Role.LAYER, [layer.input], layer=layer))
            # A matrix product can give floats at no cost, which keeps logits and residuals precise.
            if layer.is_matrix and step.output not in self._layer_inputs:
                self.steps[node] = Step(node, Role.LAYER, [layer.input], layer=layer)
            else:
                self._add(step)
        elif node not in self.tables and self.network.is_activation(node.key):
            if (found := read_step(node)) is None or not self._is_worth(found):
                raise StaysFloatError("it has no 8-bit form")
            if self.coded.isdisjoint(found.inputs):
                raise StaysFloatError("its inputs are floats")
            if not all(name in self.coded or name in self._layer_inputs for name in found.inputs):
                raise StaysFloatError("one of its inputs stays a float")
            self._add(self._clamped(found) if found.kind is Role.ADD else found)

    def _is_worth(self, step: Step) -> bool:
        """A rectifier must lead to layers alone, and a normalization keeps its mean precise."""
        readers = self.value_readers(step.output)
        if step.kind is Role.OTHER:
            return False
        if step.kind is Role.RECTIFIER:
            return step.output in self._layer_inputs and all(x in self.layers for x in readers)
        is_mean = step.kind is Role.GLOBAL_AVERAGE_POOL
        return not (is_mean and any(x.match(p.SUB()) for x in readers))

    def _add(self, step: Step) -> None:
        self.steps[step.node] = self.makers[step.output] = step
        self.coded.add(step.output)
        self.absorbed.update(step.clamps)

    def _clamped(self, step: Step) -> Step:
        network = self.network
        while (node := network.only_reader(step.output)) and node not in self.excluded:
            source, clamps = node.trace(CLAMP)
            if not clamps or source is not network.tensors[step.output]:
                break
            low, high = step.bounds
            for clamp in clamps:
                bound = float(clamp["bound"].scalar() or 0)
                if clamp.root.primitive is p.MAX:
                    low = max(low, bound)
                else:
                    high = min(high, bound)
            if not low <= 0 <= high:
                break
            step.bounds = low, high
            step.clamps.append(node)
        return step
