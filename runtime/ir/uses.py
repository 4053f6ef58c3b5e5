"""Who makes and who reads each value: the index that patterns are matched with."""

from collections import defaultdict
from collections.abc import Iterable

from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Primitive


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.producers = {value: op for op in graph.ops for value in op.outputs}
        self.positions = {op: position for position, op in enumerate(graph.ops)}
        self.consumers: defaultdict[Value, list[Op]] = defaultdict(list)
        self.outputs = set(graph.outputs)
        for op in graph.ops:
            for value in dict.fromkeys(op.inputs):
                self.consumers[value].append(op)

    def made_by(self, value: Value, *primitives: Primitive) -> Op | None:
        """The operation that makes `value`, if it is one of `primitives`."""
        op = self.producers.get(value)
        return op if op is not None and op.primitive in primitives else None

    def is_private(self, value: Value) -> bool:
        """Whether just one operation reads `value`, so that fusing it away repeats no work."""
        return len(self.consumers[value]) == 1 and value not in self.outputs

    def privately_made_by(self, value: Value, *primitives: Primitive) -> Op | None:
        return self.made_by(value, *primitives) if self.is_private(value) else None


def needed_ops(ops: Iterable[Op], outputs: Iterable[Value]) -> tuple[Op, ...]:
    """The operations that `outputs` depend on, in their order."""
    needed = set(outputs)
    kept = []
    for op in reversed(list(ops)):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept))
