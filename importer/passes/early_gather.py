"""Gathers from a stored table before unpacking and dequantizing it. No result changes.

An embedding table is often the largest tensor of a model, and a run reads a few of its rows.
"""

from functools import partial

from quantir.importer.passes.rewriting import Rewriter, rewrite
from quantir.runtime import primitives as p
from quantir.runtime.ir.gathering import gather_and_dequantize
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.types import static_shape

_EXPANSIONS = (p.UNPACK, p.DEQUANTIZE, p.CAST)
_MAX_STEPS = 4  # unpack, reshape, dequantize, cast


def gather_early(graph: Graph) -> Graph:
    return rewrite(graph, lambda: _rule)


def _rule(b: Rewriter, op: Op) -> list[Value] | None:
    if op.primitive is not p.GATHER or op.inputs[1].shape is None:
        return None
    table, indices = op.inputs
    axis = op.attributes["axis"]
    return [_gather(b, table, indices, axis)] if _expansion(b, table) else None


def _expansion(b: Rewriter, table: Value) -> Op | None:
    """The last of the operations that expand a stored tensor into `table`."""
    source = table
    for _ in range(_MAX_STEPS):
        if op := b.made_by(source, *_EXPANSIONS, p.RESHAPE):
            source = op.inputs[0]
    if source.constant is None:
        return None
    return b.made_by(table, *_EXPANSIONS)


def _gather(b: Rewriter, table: Value, indices: Value, axis: int) -> Value:
    op = _expansion(b, table)
    if op is None or any(static_shape(operand.shape) is None for operand in op.inputs):
        return b.gather(table, indices, axis)
    if op.primitive is p.DEQUANTIZE:
        blocks = op.attributes["blocks"]
        return gather_and_dequantize(b, op.inputs, blocks, indices, axis, partial(_gather, b))
    if op.primitive is p.UNPACK and axis % table.rank == table.rank - 1:
        return b.gather(table, indices, axis)  # neighbours along this axis share a byte
    return b.emit(op.primitive, _gather(b, op.inputs[0], indices, axis), **op.attributes)
