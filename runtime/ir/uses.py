"""Who makes and who reads each value: the index that patterns are matched with."""

from collections.abc import Iterable
from itertools import count

from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Primitive


class Uses:
    """Of one graph, without those nested in it. A rewrite keeps it up to date as it goes."""

    def __init__(self, graph: Graph) -> None:
        self.producers: dict[Value, Op] = {}
        self.positions: dict[Op, int] = {}
        self.outputs = set(graph.outputs)
        self._readers: dict[Value, dict[Op, None]] = {}
        self._counter = count()
        for op in graph.ops:
            self.add(op)

    def readers(self, value: Value) -> list[Op]:
        return list(self._readers.get(value, ()))

    def made_by(self, value: Value, *primitives: Primitive) -> Op | None:
        """The operation that makes `value`, if it is one of `primitives`."""
        op = self.producers.get(value)
        return op if op is not None and op.primitive in primitives else None

    def is_private(self, value: Value, *readers: Op) -> bool:
        """Whether only `readers` use the value, so that fusing it into them repeats no work."""
        found = self._readers.get(value, ())
        return value not in self.outputs and all(op in readers for op in found)

    def add(self, op: Op) -> None:
        self.positions[op] = next(self._counter)
        for value in op.outputs:
            self.producers[value] = op
        for value in op.inputs:
            self._readers.setdefault(value, {})[op] = None

    def remove(self, op: Op, operands: Iterable[Value]) -> None:
        """It no longer reads `operands`, which are its inputs or what has replaced them."""
        for value in operands:
            self._readers.get(value, {}).pop(op, None)

    def redirect(self, old: Value, new: Value) -> None:
        """Whatever used `old` will use `new`."""
        self._readers.setdefault(new, {}).update(self._readers.pop(old, ()))
        if old in self.outputs:
            self.outputs.add(new)


def needed_ops(ops: Iterable[Op], outputs: Iterable[Value]) -> tuple[Op, ...]:
    """The operations that `outputs` depend on, in their order."""
    needed = set(outputs)
    kept = []
    for op in reversed(list(ops)):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept))
