"""The walk that passes share: offer each operation to a rule, and rewire what it replaces."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Primitive


class Rewriter(Builder):
    """A builder of the new graph that remembers which operation made each value."""

    def __init__(self) -> None:
        super().__init__()
        self._producers: dict[Value, Op] = {}
        self._indexed = 0

    def producer(self, value: Value) -> Op | None:
        for op in self.ops[self._indexed :]:
            self._producers.update(dict.fromkeys(op.outputs, op))
        self._indexed = len(self.ops)
        return self._producers.get(value)

    def made_by(self, value: Value, *primitives: Primitive) -> Op | None:
        producer = self.producer(value)
        return producer if producer is not None and producer.primitive in primitives else None


Rewrite: TypeAlias = Callable[[Rewriter, Op], Sequence[Value] | None]
"""Gives values to use instead of an operation's results, or None to keep the operation."""


def rewrite(graph: Graph, new_rule: Callable[[], Rewrite]) -> Graph:
    """Apply a rule to a graph, and a fresh one to each nested graph."""
    rule, b = new_rule(), Rewriter()
    replaced: dict[Value, Value] = {}
    for original in graph.ops:
        op = original
        subgraphs = op.subgraphs()
        if subgraphs or not replaced.keys().isdisjoint(op.inputs):
            inputs = tuple(replaced.get(value, value) for value in op.inputs)
            nested = {key: rewrite(subgraph, new_rule) for key, subgraph in subgraphs.items()}
            op = Op(op.primitive, inputs, {**op.attributes, **nested}, op.outputs, op.origin)
        b.origin = op.origin
        results = rule(b, op)
        if results is None:
            b.ops.append(op)
            continue
        for old, new in zip(op.outputs, results, strict=True):
            replaced[old] = new
            new.name = new.name or old.name
    return replace(
        graph,
        ops=tuple(b.ops),
        outputs=tuple(replaced.get(value, value) for value in graph.outputs),
        tensors={name: replaced.get(value, value) for name, value in graph.tensors.items()},
    )
