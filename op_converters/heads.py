"""What the attention operators share: heads, masks and rotation tables.

Masks and tables are built from sizes and from operands that all layers have in common, so that
they are computed once for the whole model.
"""

from quantir.op_converters.checks import checked
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir.builder import Builder, Operand
from quantir.runtime.ir.dtypes import FLOAT64, INDEX_TYPES, INT64, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank


def at_most(b: Builder, left: Operand, right: Operand) -> Value:
    return b.binary(p.LESS_EQUAL, left, right)


def both(b: Builder, left: Value, right: Value) -> Value:
    return b.emit(p.AND, left, right)


def rows_of(b: Builder, table: Value, indices: Value) -> Value:
    """Like Gather, except that a negative index is an error."""
    check_rank(table, 2, f"the table {table.label}")
    return b.gather(table, checked(b, indices, at_most(b, 0, indices), "an index is negative"), 0)


def split_heads(b: Builder, x: Value, heads: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    check_rank(x, 3, x.label)
    width = x.dim(2)
    if heads < 1 or (isinstance(width, int) and width % heads):
        raise ModelError(f"{x.type} cannot be split into {heads} heads")
    if isinstance(width, int) and width:
        split = b.reshape(x, [0, 0, heads, width // heads], copy_zeros=True)
    else:  # -1 would be ambiguous for an empty tensor
        split = b.reshape(x, [b.dim(x, 0), b.dim(x, 1), heads, b.div(b.dim(x, 2), heads)])
    return b.transpose(split, (0, 2, 1, 3))


def merge_heads(b: Builder, x: Value) -> Value:
    rows, width = b.transpose(x, (0, 2, 1, 3)), b.mul(b.dim(x, 1), b.dim(x, 3))
    if width.scalar():
        return b.reshape(rows, [0, 0, width], copy_zeros=True)
    return b.reshape(rows, [b.dim(x, 0), b.dim(x, 2), width])


def score_scale(b: Builder, q: Value, scale: float) -> tuple[Value, float]:
    """The query and the factor for its scores. A `scale` of 0 means 1 / sqrt(head size)."""
    if scale:
        return q, scale
    if isinstance(size := q.dim(3), int):
        return q, max(size, 1) ** -0.5
    return b.div(q, b.cast(b.emit(p.SQRT, b.cast(b.dim(q, 3), FLOAT64)), q.dtype)), 1.0


def attend(b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: float) -> Value:
    q, scale = score_scale(b, q, scale)
    return merge_heads(b, b.emit(p.ATTENTION, q, k, v, bias, scale=scale))


def mask_bias(b: Builder, visible: Value, penalty: float, dtype: DType) -> Value:
    return b.where(visible, b.constant(0, dtype), penalty)


def unpadded_keys(
    b: Builder, mask: Value, batch: Value, length: Value, keys: Value, *, broadcasts: bool = False
) -> Value:
    """Which keys a padding mask leaves visible, as [batch, 1, 1 or length, keys].

    With `broadcasts` it may be a single column. That treats all keys alike, and so hides none.
    """
    check_dtype(mask, INDEX_TYPES, "the mask")
    if mask.rank == 1:
        return _keys_between_bounds(b, b.cast(mask, INT64), batch, keys)
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    expected = b.sizes([batch, keys] if mask.rank == 2 else [batch, length, keys])
    fits, visible = b.equal(b.shape(mask), expected), b.less(0, mask)
    if broadcasts and mask.rank == 2:
        column = b.equal(b.dim(mask, 1), 1)
        fits = b.emit(p.OR, fits, both(b, column, b.equal(b.shape(mask), 1)))
        visible = b.emit(p.OR, visible, column)
    visible = checked(b, visible, fits, "the mask has the wrong shape")
    return b.unsqueeze(visible, [1, 2] if mask.rank == 2 else [1])


def _keys_between_bounds(b: Builder, bounds: Value, batch: Value, keys: Value) -> Value:
    """`bounds` holds each sequence's end, and may go on with each one's start.

    A third form goes on with 2 * batch + 2 offsets into packed sequences, which add nothing here.
    """
    count, twice = b.dim(bounds, 0), b.mul(batch, 2)
    forms = b.equal(count, b.sizes([batch, twice, b.add(b.mul(batch, 3), 2)]))
    known_form = b.less(0, b.reduce(b.cast(forms, INT64), p.Reduction.SUM))
    message = "a mask vector must have batch, 2 * batch or 3 * batch + 2 entries"
    bounds = checked(b, bounds, known_form, message)
    ends = b.slice(bounds, 0, 0, batch)
    starts = b.slice(b.concat([bounds, b.mul(ends, 0)], 0), 0, batch, twice)
    starts = b.where(b.equal(count, twice), starts, 0)
    starts, ends = b.unsqueeze(starts, [1, 2, 3]), b.unsqueeze(ends, [1, 2, 3])
    key = b.arange(keys)
    return both(b, at_most(b, starts, key), b.less(key, ends))


def rotation_tables(b: Builder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    """The rows for `positions` of shape [batch or 1, length], to broadcast over the heads."""
    positions = b.unsqueeze(positions, [1])
    return rows_of(b, cos, positions), rows_of(b, sin, positions)
