"""One step of a decoder's attention: append to the cache, then attend to what each token may see.

It owns its mask, so that no tensor grows with the square of the length.
"""

import math

import numpy as np

from quantir.runtime.errors import InputError, ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64, Array, widened, working_type
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, Trait, check_dtype, check_rank, common_dtype
from quantir.runtime.ir.types import TensorType, check_broadcasts_to, conflict, equal_dim
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.attention import (
    ATTENTION,
    attention_type,
    grouped_product,
    query_blocks,
    repeat_heads,
)
from quantir.runtime.primitives.elementwise import AND, MAX, MIN, TANH
from quantir.runtime.primitives.indexing import GATHER_ND
from quantir.runtime.primitives.reduction import SOFTMAX, softmax


def _type(
    q: Value, k: Value, v: Value, past_k: Value, past_v: Value, starts: Value, ends: Value,
    total: Value, sinks: Value, bias: Value | None = None, *, scale: float, softcap: float,
    causal: bool, window: int,
) -> tuple[TensorType, ...]:  # fmt: skip
    result = attention_type(q, k, v, scale=scale)
    attention_type(q, past_k, past_v, scale=scale)
    common_dtype(q, sinks, bias)
    equal_dim(k.dim(1), past_k.dim(1), "the head counts of the key and its past")
    equal_dim(v.dim(3), past_v.dim(3), "the head sizes of the value and its past")
    if k.dim(2) != 0 and conflict(k.dim(2), q.dim(2)):
        raise ModelError("query and key differ in length")
    for lengths in (starts, ends):
        check_dtype(lengths, [INT64], "a sequence's length")
        check_rank(lengths, 1, "the sequences' lengths")
        equal_dim(lengths.dim(0), q.dim(0), "the numbers of lengths and of sequences")
    check_dtype(total, [INT64], "the total length")
    check_rank(total, 0, "the total length")
    check_broadcasts_to(sinks.shape, (q.dim(1),), "head_sink")
    if bias is not None:
        check_rank(bias, 4, "attention_bias")
        check_broadcasts_to(bias.shape, (q.dim(0), q.dim(1), q.dim(2), None), "attention_bias")
    return result, *(TensorType(x.dtype, (x.dim(0), x.dim(1), None, x.dim(3))) for x in (k, v))


def updated_caches(*operands: Array) -> tuple[Array, Array]:
    """Each sequence's used past, then its new rows, then zeros. Checks the lengths first."""
    q, k, v, past_k, past_v = operands[:5]
    starts, ends, total = (lengths.tolist() for lengths in operands[5:8])
    length, new, stored = q.shape[2], k.shape[2], past_k.shape[2]
    kept = starts if new else ends  # without a key, the cache holds these tokens already
    for start, end, count in zip(starts, ends, kept, strict=True):
        fits = start >= 0 and 0 < end <= total and start + length <= total
        if not fits or (count if new else total) > stored:
            raise InputError(
                "seqlens_k and total_sequence_length do not fit the lengths of the query and"
                " the past"
            )
    if any(bias.shape[3] != total for bias in operands[9:]):
        raise InputError("attention_bias must have total_sequence_length columns")
    rows = max(total, stored)
    return _appended(past_k, k, kept, rows), _appended(past_v, v, kept, rows)


def _appended(past: Array, new: Array, kept: list[int], rows: int) -> Array:
    batch, heads, stored, size = past.shape
    if rows == stored + new.shape[2] and kept.count(stored) == batch:
        return np.concatenate([past, new], 2)
    reserve((batch, heads, rows, size), past.dtype)
    present = np.zeros((batch, heads, rows, size), past.dtype)
    for sequence, count in enumerate(kept):
        present[sequence, :, :count] = past[sequence, :, :count]
        present[sequence, :, count : count + new.shape[2]] = new[sequence]
    return present


def _cached_attention(
    *operands: Array, scale: float, softcap: float, causal: bool, window: int
) -> tuple[Array, Array, Array]:
    q, *_, starts, ends, _, sinks = operands[:9]
    k, v = updated_caches(*operands)
    stops = np.broadcast_to(ends[:, None], (len(q), q.shape[2]))
    if causal:
        stops = np.minimum(stops, starts[:, None] + np.arange(1, q.shape[2] + 1))
    firsts = np.maximum(stops - window, 0) if window else np.zeros_like(stops)
    result = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    wide_k, wide_v = widened(k).swapaxes(2, 3), widened(v)
    for rows in query_blocks(q, k.shape[2]) if result.size else ():
        first, stop = firsts[:, None, rows, None], stops[:, None, rows, None]
        seen = slice(first.min(), stop.max())
        scores = grouped_product(widened(q[:, :, rows]), wide_k[..., seen])
        scores = np.tanh(scores * (scale / softcap)) * softcap if softcap else scores * scale
        for bias in operands[9:]:
            scores += np.broadcast_to(bias, (*q.shape[:3], bias.shape[3]))[:, :, rows, seen]
        key = np.arange(seen.start, seen.stop)
        np.copyto(scores, -np.inf, where=(key < first) | (key >= stop))
        sink = np.broadcast_to(widened(sinks)[..., None, None], (*scores.shape[:3], 1))
        weights = softmax(np.concatenate([scores, sink], 3), axis=3)[..., :-1]
        result[:, :, rows] = grouped_product(weights, wide_v[:, :, seen])
    return result, k, v


def _write_appended(b: Builder, past: Value, new: Value, kept: Value, rows: Value) -> Value:
    row = b.arange(rows)
    offset = b.sub(row, b.unsqueeze(kept, [1]))
    source = b.where(b.less(offset, 0), row, b.add(offset, b.dim(past, 2)))
    used = b.less(offset, b.dim(new, 2))
    joined = b.transpose(b.concat([past, new], 2), (0, 2, 1, 3))
    moved = b.emit(GATHER_ND, joined, b.unsqueeze(b.where(used, source, 0), [2]), batch_dims=1)
    return b.transpose(b.where(b.unsqueeze(used, [2, 3]), moved, 0), (0, 2, 1, 3))


def _write_visible(b: Builder, stops: Value, total: Value, window: int) -> Value:
    """As [batch, 1, length or 1, total]."""
    distance = b.sub(b.unsqueeze(stops, [1, 3]), b.arange(total))
    seen = b.less(0, distance)
    return b.emit(AND, seen, b.less(b.sub(distance, 1), window)) if window else seen


def _write_weighted(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value,
    sinks: Value,
    scale: float,
    softcap: float,
) -> Value:
    if not softcap and sinks.scalar() == -math.inf:
        return b.emit(ATTENTION, q, k, v, bias, scale=scale)
    dtype, wide = q.dtype, working_type(q.dtype)
    q, k, v, bias, sinks = (b.cast(x, wide) for x in (q, k, v, bias, sinks))
    scores = b.matmul(q, b.transpose(repeat_heads(b, k, q), (0, 1, 3, 2)))
    scores = b.mul(scores, scale / (softcap or 1))
    scores = b.add(b.mul(b.emit(TANH, scores), softcap) if softcap else scores, bias)
    sink = b.broadcast(b.reshape(sinks, [-1, 1, 1]), [b.shape(scores, 0, 3), 1])
    weights = b.emit(SOFTMAX, b.concat([scores, sink], 3), axis=3, log=False)
    return b.cast(b.matmul(b.slice(weights, 3, 0, -1), repeat_heads(b, v, q)), dtype)


def _decompose(
    b: Builder, *operands: Value, scale: float, softcap: float, causal: bool, window: int
) -> tuple[Value, Value, Value]:
    q, k, v, past_k, past_v, starts, ends, total, sinks, *bias = operands
    kept = b.where(b.equal(b.dim(k, 2), 0), ends, starts)
    rows = b.emit(MAX, total, b.dim(past_k, 2))
    caches = _write_appended(b, past_k, k, kept, rows), _write_appended(b, past_v, v, kept, rows)
    stops = b.unsqueeze(ends, [1])
    if causal:
        positions = b.add(b.unsqueeze(starts, [1]), b.arange(b.dim(q, 2)))
        stops = b.emit(MIN, stops, b.add(positions, 1))
    mask = b.where(_write_visible(b, stops, total, window), b.like(0, q), -math.inf)
    k, v = (b.slice(cache, 2, 0, total) for cache in caches)
    mask = b.add(mask, bias[0] if bias else None)
    return _write_weighted(b, q, k, v, mask, sinks, scale, softcap), *caches


CACHED_ATTENTION = Primitive(
    "cached_attention",
    _type,
    _cached_attention,
    decompose=_decompose,
    traits=Trait.PRODUCT | Trait.COSTLY,
    meaning="Causal or full `attention` over the past and the new keys and values, and then both"
    " caches. A sequence's new tokens begin at row `starts`, and those from `ends` on are"
    " padding, which sees the rows that the last real token does. `total` is the longest"
    " sequence's length. A token sees its last `window` rows, or all if that is 0. Unless"
    " `softcap` is 0, a score s becomes `softcap * tanh(s / softcap)` before `bias` is"
    " added. `sinks` are the scores of one more key, whose value is 0.",
)
