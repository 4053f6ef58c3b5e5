"""Counts the multiply-adds of one run, from the sizes alone."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

from quantir.importer.input_shapes import dimension_names
from quantir.runtime import primitives as p
from quantir.runtime.errors import QuantirError, UnsupportedError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import (
    Ints,
    Shape,
    TensorType,
    either_shape,
    element_count,
    static_shape,
)
from quantir.runtime.primitives.images.channels_last import channel_axis


@dataclass(frozen=True)
class Unknown:
    """Why there is no count."""

    dimensions: frozenset[str] = frozenset()
    """The inputs' dimensions that it depends on and that have no size."""
    reason: str = ""
    """What stands in the way if there is no such dimension."""


def multiply_adds(graph: Graph) -> dict[Op, int | Unknown]:
    """For each product, those of nested graphs included, with a loop's iterations counted in.

    The branch of an `if` is counted as if it ran, unless the condition is a constant against it.
    """
    counter = _Counter()
    for value in graph.inputs:
        names = [dim for dim in dimension_names(value.name, value.shape) if isinstance(dim, str)]
        reason = f"input '{value.name}' has no shape"
        counter.unknowns[value] = Unknown(frozenset(names), reason)
    counter.walk(graph, graph.inputs)
    return counter.counts


def _sizes(value: Value) -> Ints:
    return tuple(map(value.size, range(value.rank)))


def _attention(op: Op) -> int | None:
    """Each query meets each key and each value, whatever a mask hides."""
    *queries, depth = _sizes(op["q"])
    keys = op.terms
    return None if keys is None else math.prod(queries) * int(keys) * (depth + op["v"].size(3))


def _einsum(op: Op) -> int:
    """The operands are multiplied two at a time, the cheapest two first."""
    left, arrow, right = op.attributes["equation"].partition("->")
    terms: list[set[str | int]] = []
    sizes: dict[str | int, int] = {}
    for term, value in zip(left.split(","), op.inputs, strict=True):
        before, _, after = term.partition("...")
        batch = range(len(before + after) - value.rank, 0)  # numbered from the end, to broadcast
        terms.append({*before, *batch, *after})
        for axis, size in zip((*before, *batch, *after), _sizes(value), strict=True):
            sizes[axis] = sizes.get(axis, 1) if size == 1 else size
    result = right if arrow else [letter for letter in left if left.count(letter) == 1]
    kept = {axis for axis in sizes if isinstance(axis, int) or axis in result}
    total = 0
    while len(terms) > 1:
        cost, first, second = min(
            (math.prod(sizes[axis] for axis in terms[i] | terms[j]), i, j)
            for i, j in combinations(range(len(terms)), 2)
        )
        axes = terms.pop(second) | terms.pop(first)
        terms.append(axes & kept.union(*terms))
        total += cost
    return total


def _by_terms(op: Op) -> int | None:
    return None if (terms := op.terms) is None else math.prod(_sizes(op.output)) * int(terms)


_FORMULAS = {p.ATTENTION: _attention, p.EINSUM: _einsum}
"""For those that take several products. Each raises or gives None if it lacks a size."""


class _Counter:
    """Types the graph again as it goes. At import, a loop's states keep only their rank, and its
    stacked results no length, although most loops are as regular as an LSTM."""

    def __init__(self) -> None:
        self.counts: dict[Op, int | Unknown] = {}
        self.unknowns: dict[Value, Unknown] = {}
        self.producers: dict[Value, Op] = {}

    def walk(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        typed = dict(zip(graph.inputs, inputs, strict=True))
        for original in graph.ops:
            op = replace(original, inputs=tuple(typed.get(v, v) for v in original.inputs))
            op = replace(op, outputs=tuple(self._results(op, op.inputs != original.inputs)))
            typed.update(zip(original.outputs, op.outputs, strict=True))
            unknown = self._blame(op.inputs, f"only a run tells the sizes in {op.where}")
            self.unknowns.update((v, unknown) for v in op.outputs if v.constant is None)
            self.producers.update(dict.fromkeys(op.outputs, op))
            if Trait.PRODUCT in op.primitive.traits:
                self.counts[original] = self._transposed(op) or _count(op, unknown)
        return [typed.get(value, value) for value in graph.outputs]

    def _transposed(self, op: Op) -> int | None:
        """Lowering makes it a convolution of an image with zeros put in, which do not count."""
        if not (op.origin and "ConvTranspose" in op.origin.op_type and "window" in op.attributes):
            return None
        x, w = op["x"], op["w"]
        while (maker := self.producers.get(x)) and (
            maker.origin == op.origin or maker.primitive is p.DILATE
        ):
            x = maker.inputs[0]
        channels: int = w.size(channel_axis(op)) * op.attributes["group"]
        return (element_count(x.shape) or 0) * math.prod(_sizes(w)) // channels

    def _blame(self, values: Iterable[Value], otherwise: str) -> Unknown:
        known = {value: self.unknowns[value] for value in values if value in self.unknowns}
        reasons = (each.reason for v, each in known.items() if static_shape(v.shape) is None)
        dimensions = frozenset[str]().union(*(each.dimensions for each in known.values()))
        return Unknown(dimensions, next(reasons, otherwise))

    def _results(self, op: Op, changed: bool) -> Sequence[Value]:
        if op.primitive is p.IF:
            return self._branches(op)
        if op.primitive is p.LOOP:
            return self._loop(op)
        if op.primitive is p.REGION:
            return self.walk(op.attributes["body"], op.inputs)
        if op.primitive is p.EXPERTS:
            self.walk(expert := op.attributes["expert"], expert.inputs)
            self._repeat(
                expert, Unknown(reason=f"only a run tells the experts that {op.where} uses")
            )
        if changed:
            with suppress(QuantirError):  # it may be in a branch that is never taken
                return Builder().emit_many(op.primitive, *op.inputs, **op.attributes)
        return op.outputs

    def _branches(self, op: Op) -> list[Value]:
        condition, *captured = op.inputs
        then, otherwise = op.attributes["then_branch"], op.attributes["else_branch"]
        first = self.walk(then, captured[: len(then.inputs)])
        second = self.walk(otherwise, captured[len(then.inputs) :])
        if condition.constant is not None:
            self._repeat(otherwise if condition.constant else then, 0)
            return first if condition.constant else second
        pairs = zip(first, second, strict=True)
        return [_like(a, either_shape(a.shape, b.shape)) for a, b in pairs]

    def _loop(self, op: Op) -> list[Value]:
        trips, condition, *operands = op.inputs
        body, carried = op.attributes["body"], op.attributes["carried"]
        shapes = [value.shape for value in operands[:carried]]
        unknown = self._blame(op.inputs, f"only a run tells the states' sizes in {op.where}")
        while True:  # until the states' shapes hold for every iteration
            states = list(map(_like, operands, shapes))
            self.unknowns.update(dict.fromkeys(states, unknown))
            going, *results = self.walk(body, [body.inputs[0], *states, *operands[carried:]])
            later = [either_shape(s, v.shape) for s, v in zip(shapes, results, strict=False)]
            if later == shapes:
                break
            shapes = later
        count = trips.ints() if condition.scalar() and going.scalar() else None
        if count is None:
            self._repeat(body, self._blame([trips], f"only a run tells how often {op.where} loops"))
            return [*states, *op.outputs[carried:]]
        times = max(count[0], 0)
        self._repeat(body, times)
        rows = results[carried:]
        return [*states, *(_like(v, None if v.shape is None else (times, *v.shape)) for v in rows)]

    def _repeat(self, body: Graph, times: int | Unknown) -> None:
        for op in filter(self.counts.__contains__, body.walk()):
            count = self.counts[op]
            if 0 in (count, times):
                self.counts[op] = 0
            elif isinstance(times, Unknown):
                own = count.dimensions if isinstance(count, Unknown) else ()
                self.counts[op] = Unknown(times.dimensions.union(own), times.reason)
            elif isinstance(count, int):
                self.counts[op] = count * times


def _like(value: Value, shape: Shape | None) -> Value:
    return Value(TensorType(value.dtype, shape))


def _count(op: Op, unknown: Unknown) -> int | Unknown:
    if op.primitive.terms is None:
        return Unknown(reason=f"there is no formula for the primitive {op.primitive.name}")
    with suppress(UnsupportedError):
        if (count := _FORMULAS.get(op.primitive.base, _by_terms)(op)) is not None:
            return count
    return unknown
