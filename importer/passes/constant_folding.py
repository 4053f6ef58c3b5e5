"""Replaces operations on constants by their results. No result changes."""

from quantir.importer.passes.rewriting import Rewriter, rewrite
from quantir.runtime.ir.folding import evaluate
from quantir.runtime.ir.graph import Graph, Op, Value

_SMALL_BYTES = 1 << 20
_BUDGET_BYTES = 256 << 20  # for all that folding may add beyond the size of the stored weights


def fold_constants(graph: Graph) -> Graph:
    stored = {v for op in graph.walk() for v in op.inputs if v.constant is not None}
    budget = _BUDGET_BYTES + 2 * _bytes(stored)

    def fold(b: Rewriter, op: Op) -> list[Value] | None:
        nonlocal budget
        if not op.primitive.foldable or (op.inputs and op.inputs[0].constant is None):
            return None
        # Twice the operands lets float16 weights widen once, and keeps 8-bit weights as they are.
        arrays = evaluate(op, min(budget, max(_SMALL_BYTES, 2 * _bytes(set(op.inputs)))))
        if arrays is None:
            return None
        budget -= sum(array.nbytes for array in arrays if array.flags.writeable)  # views are free
        return [Value.of(array) for array in arrays]

    return rewrite(graph, lambda: fold)


def _bytes(values: set[Value]) -> int:
    return sum(value.constant.nbytes for value in values if value.constant is not None)
