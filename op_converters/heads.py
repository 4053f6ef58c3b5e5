"""What the attention operators share: heads, masks and rotation tables.

Masks and tables are built from sizes and from operands that all layers have in common, so that
they are computed once for the whole model.
"""

from quantir.op_converters.checks import checked
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir.builder import Builder, Operand
from quantir.runtime.ir.dtypes import FLOAT32, INDEX_TYPES, INT64, DType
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
    size = width // heads if isinstance(width, int) else -1
    return b.transpose(b.reshape(x, [0, 0, heads, size], copy_zeros=True), (0, 2, 1, 3))


def merge_heads(b: Builder, x: Value) -> Value:
    heads, size = x.dim(1), x.dim(3)
    width = heads * size if isinstance(heads, int) and isinstance(size, int) else -1
    return b.reshape(b.transpose(x, (0, 2, 1, 3)), [0, 0, width], copy_zeros=True)


def score_scale(b: Builder, q: Value, scale: float) -> tuple[Value, float]:
    """The query and the factor for its scores. A `scale` of 0 means 1 / sqrt(head size)."""
    if scale:
        return q, scale
    if isinstance(size := q.dim(3), int):
        return q, size**-0.5
    return b.div(q, b.cast(b.emit(p.SQRT, b.cast(b.dim(q, 3), FLOAT32)), q.dtype)), 1.0


def attend(b: Builder, q: Value, k: Value, v: Value, bias: Value | None, scale: float) -> Value:
    q, scale = score_scale(b, q, scale)
    return merge_heads(b, b.emit(p.ATTENTION, q, k, v, bias, scale=scale))


def mask_bias(b: Builder, visible: Value, penalty: float, dtype: DType) -> Value:
    return b.where(visible, b.constant(0, dtype), penalty)


def unpadded_keys(b: Builder, mask: Value, batch: Value, length: Value, keys: Value) -> Value:
    """Which keys a padding mask leaves visible, as [batch, 1, 1 or length, keys]."""
    check_dtype(mask, INDEX_TYPES, "the mask")
    if mask.rank == 1:
        return _keys_between_bounds(b, b.cast(mask, INT64), batch, keys)
    if mask.rank not in (2, 3):
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    expected = b.sizes([batch, keys] if mask.rank == 2 else [batch, length, keys])
    mask = checked(b, mask, b.equal(b.shape(mask), expected), "the mask has the wrong shape")
    return b.unsqueeze(b.less(0, mask), [1, 2] if mask.rank == 2 else [1])


def _keys_between_bounds(b: Builder, bounds: Value, batch: Value, keys: Value) -> Value:
    """`bounds` holds each sequence's end, and may go on with each one's start."""
    count, twice = b.dim(bounds, 0), b.mul(batch, 2)
    known_form = b.emit(p.OR, b.equal(count, batch), b.equal(count, twice))
    bounds = checked(b, bounds, known_form, "a mask vector must have 1 or 2 entries per sequence")
    bounds = b.unsqueeze(b.concat([bounds, b.mul(bounds, 0)], 0), [1, 2, 3])
    ends, starts = b.slice(bounds, 0, 0, batch), b.slice(bounds, 0, batch, twice)
    key = b.arange(keys)
    return both(b, at_most(b, starts, key), b.less(key, ends))


def rotation_tables(b: Builder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    """The rows for `positions` of shape [batch or 1, length], to broadcast over the heads."""
    positions = b.unsqueeze(positions, [1])
    return rows_of(b, cos, positions), rows_of(b, sin, positions)
