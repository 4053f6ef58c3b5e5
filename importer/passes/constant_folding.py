"""Replaces operations on constants by their results. No result changes."""

from quantir.runtime.budget import Budget, stored_bytes
from quantir.runtime.ir.folding import evaluate, is_constant, result_bytes, work
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.rewriting import Rewriter, rewrite

_SMALL_BYTES = 1 << 20
_BUDGET_BYTES = 32 << 20  # for all that folding may add, beyond twice the stored weights
_BUDGET_WORK = 32 << 20
_WORK_PER_STORED_BYTE = 16  # each weight may pass through several operations


def fold_constants(graph: Graph) -> Graph:
    stored = stored_bytes(graph)
    memory = Budget(_BUDGET_BYTES + 2 * stored)
    time = Budget(_BUDGET_WORK + _WORK_PER_STORED_BYTE * stored)

    @rule(operation())
    def fold(b: Rewriter, match: Match) -> list[Value] | None:
        op = match.root
        if not (op.primitive.foldable and is_constant(op)):
            return None
        # Twice the operands lets float16 weights widen once, and keeps 8-bit weights as they are.
        operands = sum(v.constant.nbytes for v in set(op.inputs) if v.constant is not None)
        room = min(memory.left, max(_SMALL_BYTES, 2 * operands))
        if (work(op) and result_bytes(op) > room) or not time.spend(work(op)):
            return None
        if (arrays := evaluate(op, room)) is None:
            return None
        memory.spend(sum(array.nbytes for array in arrays if array.flags.writeable))  # not views
        return [Value.of(array) for array in arrays]

    return rewrite(graph, [fold])
