"""Lookups in tables: the embeddings of BERT, and the angles of rotary embedding."""

from collections.abc import Sequence

from quantir.op_converters.shared.checks import at_most, checked
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank


def lookup(b: Builder, table: Value, indices: Value) -> Value:
    """Like Gather, except that a negative index is an error."""
    check_rank(table, 2, f"the table {table.label}")
    return b.gather(table, checked(b, indices, at_most(b, 0, indices), "an index is negative"), 0)


def rotary_tables(b: Builder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    """The rows for `positions` of shape [batch or 1, length], to broadcast over the heads."""
    positions = b.unsqueeze(positions, [1])
    return lookup(b, cos, positions), lookup(b, sin, positions)


def _per_token(b: Builder, x: Value, input_ids: Value, first_axis: int = 0) -> Value:
    check_rank(x, 2, x.label)
    fits = b.equal(b.shape(x, first_axis), b.shape(input_ids, first_axis))
    return checked(b, x, fits, f"{x.label} does not have the shape of input_ids")


def bert_embeddings(
    b: Builder, input_ids: Value, position_ids: Value | None, segment_ids: Value | None,
    tables: Sequence[Value | None],
) -> list[Value]:  # fmt: skip
    """Each token's word and position rows, and its segment row if there is such a table."""
    check_rank(input_ids, 2, "input_ids")
    if (segment_ids is None) != (tables[2] is None):
        raise ModelError("segment_ids and segment_embedding must be given together")
    positions = position_ids and _per_token(b, position_ids, input_ids, 1)
    segments = segment_ids and _per_token(b, segment_ids, input_ids)
    indices = (input_ids, positions or b.arange(b.dim(input_ids, 1)), segments)
    return [lookup(b, t, ids) for t, ids in zip(tables, indices, strict=True) if t and ids]


def token_counts(b: Builder, mask: Value | None, input_ids: Value) -> Value:
    if mask is None:
        return b.broadcast(b.constant(0, INT32), [b.dim(input_ids, 0)])
    real = b.equal(_per_token(b, mask, input_ids), 1)
    return b.reduce(b.cast(real, INT32), p.Reduction.SUM, [1])
