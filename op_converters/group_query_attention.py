"""The attention of decoder models: shared key heads, rotary positions and a key-value cache."""

import math
from typing import NamedTuple

from quantir.op_converters.checks import checked, within
from quantir.op_converters.heads import (
    at_most,
    attend,
    both,
    mask_bias,
    merge_heads,
    rotation_tables,
    score_scale,
    split_heads,
)
from quantir.op_converters.registry import MICROSOFT, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value


class _Layout(NamedTuple):
    """Where the tokens of one step lie in the cache. Every layer has the same."""

    length: Value
    """The new tokens per sequence, with padding."""
    stored: Value
    """The rows of the past, of which some may be unused."""
    total: Value
    """The tokens of the longest sequence, past and new."""
    rows: Value
    """The rows of the present."""
    starts: Value
    """[batch, 1]: the row of each sequence's first new token."""
    ends: Value
    """[batch, 1]: the row after its last token that is not padding."""

    def positions(self, b: Builder) -> Value:
        return b.add(self.starts, b.arange(self.length))


def _layout(b: Builder, query: Value, past: Value | None, seqlens: Value, total: Value) -> _Layout:
    length = b.dim(query, 1)
    stored = b.dim(past, 2) if past else b.constant(0, INT64)
    total = b.scalar(b.cast(total, INT64), "total_sequence_length")
    ends = b.add(b.reshape(b.cast(seqlens, INT64), [b.dim(query, 0), 1]), 1)
    # A step that makes up the whole sequence is a prompt, which may be padded on the right.
    starts = b.mul(b.sub(ends, length), b.cast(b.less(length, total), INT64))
    within_total = both(b, b.less(0, ends), at_most(b, b.clamp(ends, length), total))
    within_past = within(b, starts, 0, stored)
    message = "seqlens_k and total_sequence_length do not fit the lengths of the query and the past"
    starts = checked(b, starts, both(b, within_total, within_past), message)
    return _Layout(length, stored, total, b.clamp(total, stored), starts, ends)


def _given_positions(b: Builder, position_ids: Value, layout: _Layout) -> Value:
    """Of a prompt's position_ids only the very first counts, as the schema says."""
    counted = b.add(b.gather(b.flatten(position_ids), 0, 0), b.arange(layout.length))
    return b.where(b.less(layout.length, layout.total), position_ids, counted)


def _compacted(b: Builder, joined: Value, layout: _Layout) -> Value:
    """Move each sequence's new rows up against its used past, and fill the rest with zeros."""
    row = b.arange(layout.rows)
    offset = b.sub(row, layout.starts)
    source = b.where(b.less(offset, 0), row, b.add(offset, layout.stored))
    used = b.less(offset, layout.length)
    indices = b.unsqueeze(b.where(used, source, 0), [2])
    moved = b.emit(p.GATHER_ND, b.move_axis(joined, 2, 1), indices, batch_dims=1)
    return b.move_axis(b.where(b.unsqueeze(used, [2, 3]), moved, 0), 1, 2)


def _present(b: Builder, joined: list[Value], layout: _Layout) -> tuple[Value, ...]:
    """The new caches. Usually the whole past is in use, and they are `joined` as it stands."""
    full = both(
        b,
        b.equal(layout.starts, layout.stored),
        b.equal(layout.rows, b.add(layout.stored, layout.length)),
    )
    usual = b.equal(b.reduce(b.cast(b.emit(p.NOT, full), INT64), p.Reduction.SUM), 0)
    kept, kept_inputs = b.nested().close(joined)
    inner = b.nested()
    moved, moved_inputs = inner.close([_compacted(inner, x, layout) for x in joined])
    operands = (usual, *kept_inputs, *moved_inputs)
    return b.emit_many(p.IF, *operands, then_branch=kept, else_branch=moved)


def _visible_keys(b: Builder, layout: _Layout, causal: int, window: int) -> Value:
    """As [batch, 1, length, rows]. Padding sees what the last real token does."""
    last = b.sub(layout.ends, 1)
    if causal:
        last = b.clamp(layout.positions(b), None, last)
    age = b.sub(b.unsqueeze(last, [1, 3]), b.arange(layout.rows))
    seen = at_most(b, 0, age)
    return seen if window == -1 else both(b, seen, b.less(age, window))


def _over_all_rows(b: Builder, bias: Value, layout: _Layout) -> Value:
    """Extend the attention bias over the rows of a cache that is longer than the sequences."""
    fits = b.equal(b.dim(bias, 3), layout.total)
    bias = checked(b, bias, fits, "attention_bias must have total_sequence_length columns")
    return _padded(b, bias, 3, b.sub(layout.rows, layout.total))


def _padded(b: Builder, x: Value, axis: int, count: Value | int) -> Value:
    pads = b.sizes([count if index == 4 + axis else 0 for index in range(8)])
    return b.emit(p.PAD, x, pads, b.like(0, x), mode=p.PadMode.CONSTANT)


def _with_sink(b: Builder, bias: Value, sink: Value) -> Value:
    """One more column, which holds each head's score for a key and a value of zeros."""
    sink = b.reshape(sink, [-1, 1, 1])
    column = b.broadcast(sink, [b.shape(bias, 0, 3), 1])
    return b.concat([b.broadcast(bias, b.shape(column)), column], 3)


def _attend_capped(
    b: Builder, q: Value, k: Value, v: Value, bias: Value, scale: float, softcap: float
) -> Value:
    q, scale = score_scale(b, q, scale)
    shared = b.div(b.arange(q.size(1)), q.size(1) // k.size(1))
    scores = b.matmul(q, b.transpose(b.gather(k, shared, 1), (0, 1, 3, 2)))
    scores = b.mul(b.emit(p.TANH, b.mul(scores, scale / softcap)), softcap)
    weights = b.emit(p.SOFTMAX, b.add(scores, bias), axis=3, log=False)
    return merge_heads(b, b.matmul(weights, b.gather(v, shared, 1)))


def _rotated_heads(
    b: Builder, query: Value, key: Value | None, value: Value | None, heads: int, shared: int,
    tables: tuple[Value, Value] | None, interleaved: bool,
) -> tuple[Value, Value, Value]:  # fmt: skip
    def rotated(x: Value) -> Value:
        return b.emit(p.ROTARY, x, *tables, interleaved=interleaved) if tables else x

    if key and value:
        fits = b.equal(b.dim(key, 1), b.dim(query, 1))
        q = split_heads(b, checked(b, query, fits, "query and key differ in length"), heads)
        return rotated(q), rotated(split_heads(b, key, shared)), split_heads(b, value, shared)
    packed = split_heads(b, query, heads + 2 * shared)
    qk = rotated(b.slice(packed, 1, 0, heads + shared))
    return b.slice(qk, 1, 0, heads), b.slice(qk, 1, heads), b.slice(packed, 1, heads + shared)


@converter("GroupQueryAttention", versions=(1,), domain=MICROSOFT)
def group_query_attention(
    b: Builder, query: Value, key: Value | None, value: Value | None, past_key: Value | None,
    past_value: Value | None, seqlens_k: Value, total_sequence_length: Value,
    cos_cache: Value | None = None, sin_cache: Value | None = None,
    position_ids: Value | None = None, attention_bias: Value | None = None,
    head_sink: Value | None = None, /, *, num_heads: int, kv_num_heads: int, causal: int = 1,
    do_rotary: int = 0, k_quant_type: str = "NONE", local_window_size: int = -1,
    qk_output: int = 0, rotary_interleaved: int = 0, scale: float = 0.0,
    sliding_window_cache: int = 0, smooth_softmax: int = 0, softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Results:  # fmt: skip
    check_choice("k_quant_type", k_quant_type, ["NONE"])
    check_choice("v_quant_type", v_quant_type, ["NONE"])
    check_choice("qk_output", qk_output, [0])
    check_choice("sliding_window_cache", sliding_window_cache, [0])
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise ModelError(f"{num_heads} query heads cannot share {kv_num_heads} key heads")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ModelError(f"local_window_size={local_window_size} is invalid with causal={causal}")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ModelError("a key and its value must be given together")
    layout = _layout(b, query, past_key, seqlens_k, total_sequence_length)
    tables = None
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary=1 needs cos_cache and sin_cache")
        positions = layout.positions(b)
        if position_ids is not None:
            positions = _given_positions(b, b.reshape(position_ids, b.shape(positions)), layout)
        tables = rotation_tables(b, cos_cache, sin_cache, positions)
    q, k, v = _rotated_heads(
        b, query, key, value, num_heads, kv_num_heads, tables, rotary_interleaved == 1
    )
    if past_key and past_value:
        k, v = b.concat([past_key, k], 2), b.concat([past_value, v], 2)
    k, v = present = _present(b, [k, v], layout)
    bias = mask_bias(b, _visible_keys(b, layout, causal, local_window_size), -math.inf, q.dtype)
    bias = b.add(bias, attention_bias and _over_all_rows(b, attention_bias, layout))
    if head_sink or smooth_softmax == 1:
        k, v = _padded(b, k, 2, 1), _padded(b, v, 2, 1)
        bias = _with_sink(b, bias, head_sink or b.like(0, q))
    if softcap > 0:
        return _attend_capped(b, q, k, v, bias, scale, softcap), *present
    return attend(b, q, k, v, bias, scale), *present
