"""The standard's own attention operators and rotary embedding."""

from functools import partial, reduce

import numpy as np

from quantir.op_converters.registry import Node, Results, Subgraph, converter
from quantir.op_converters.shared.checks import at_most, both, checked
from quantir.op_converters.shared.heads import mask_bias, merge_heads, score_scale, split_heads
from quantir.op_converters.shared.precision import widen
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, FLOAT_TYPES, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank, common_dtype
from quantir.runtime.ir.types import check_broadcasts_to


def _in_heads(b: Builder, x: Value, heads: int | None, attribute: str) -> Value:
    """[batch, heads, length, size], from that or from [batch, length, heads * size]."""
    check_dtype(x, FLOAT_TYPES, x.label)
    if _has_heads(x, heads):
        check_rank(x, 4, x.label)
        return x
    if heads is None:
        raise ModelError(f"inputs of rank 3 need the attribute '{attribute}'")
    return split_heads(b, x, heads)


def _has_heads(x: Value, heads: int | None) -> bool:
    return heads is None if x.shape is None else x.rank != 3


def _for_each_query_head(b: Builder, shared: Value, q: Value) -> Value:
    """Keys or values, each head repeated for the consecutive query heads that share it."""
    heads, count = b.dim(q, 1), b.dim(shared, 1)
    if heads.constant is not None and heads.ints() == count.ints():
        return shared
    group = b.div(heads, count)
    group = checked(b, group, b.equal(b.mul(group, count), heads), "the heads cannot be shared")
    return b.gather(shared, b.div(b.arange(heads), group), 1)


def _scores(b: Builder, q: Value, k: Value, scale: float) -> Value:
    return b.mul(b.matmul(q, b.transpose(_for_each_query_head(b, k, q), (0, 1, 3, 2))), scale)


def _softmax_type(precision: int | None, default: DType) -> DType:
    return default if precision is None else dtypes.from_onnx(precision)


def _padded_mask(b: Builder, mask: Value, keys: Value) -> Value:
    """A mask that is too short hides the keys beyond its end."""
    missing = b.clamp(b.sub(keys, b.dim(mask, -1)), 0)
    if missing.scalar() == 0:
        return mask
    hidden = b.broadcast(b.like(-np.inf, mask), [b.shape(mask, 0, -1), missing])
    return b.concat([mask, hidden], -1)


def _position_bias(
    b: Builder, q: Value, keys: Value, past: Value | None, lengths: Value | None,
    window: tuple[int, int],
) -> Value | None:  # fmt: skip
    """Hides the keys that are padding, or too far left or right of a query. -1 is no bound."""
    key, query = b.arange(keys), b.unsqueeze(b.arange(b.dim(q, 2)), [1])
    conditions = []
    if lengths is not None:
        check_rank(lengths, 1, "nonpad_kv_seqlen")
        lengths = b.unsqueeze(lengths, [1, 2, 3])
        conditions.append(b.less(key, lengths))
    if past is not None:
        query = b.add(query, b.dim(past, 2))
    elif lengths is not None:
        query = b.add(query, b.sub(lengths, b.dim(q, 2)))
    # A window is cut to what it can cover, so that the largest int64 does not wrap.
    left, right = (b.binary(p.MIN, size, b.add(keys, b.dim(q, 2))) for size in window)
    if window[0] >= 0:
        conditions.append(at_most(b, b.sub(query, left), key))
    if window[1] >= 0:
        conditions.append(at_most(b, key, b.add(query, right) if window[1] else query))
    if not conditions:
        return None
    return mask_bias(b, reduce(partial(both, b), conditions), -np.inf, q.dtype)


def _without_hidden_rows(b: Builder, x: Value, bias: Value | None) -> Value:
    """A query that sees no key gives zeros, not NaN."""
    if bias is None:
        return x
    largest = b.reduce(bias, p.Reduction.MAX, [-1], keepdims=True)
    return b.where(b.equal(largest, -np.inf), b.like(0, x), x)


def _qk_outputs(
    b: Builder, scores: Value, bias: Value | None, softcap: float, precision: DType
) -> list[Value]:
    """The scores as they are, capped, masked, and as probabilities."""
    capped = b.mul(b.emit(p.TANH, b.div(scores, softcap)), softcap) if softcap else scores
    check_broadcasts_to(bias.shape if bias else None, scores.shape, "the attention mask")
    masked = b.add(capped, bias)
    weights = b.emit(p.SOFTMAX, b.cast(masked, precision), axis=-1, log=False)
    return [scores, capped, masked, _without_hidden_rows(b, b.cast(weights, scores.dtype), bias)]


@converter("Attention", versions=(23, 24, 25))
def attention(
    b: Builder, query: Value, key: Value, value: Value, mask: Value | None = None,
    past_key: Value | None = None, past_value: Value | None = None, lengths: Value | None = None,
    /, *, node: Node, is_causal: int = 0, kv_num_heads: int | None = None,
    left_window_size: int = -1, q_num_heads: int | None = None, qk_matmul_output_mode: int = 0,
    right_window_size: int = -1, scale: float | None = None, softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Results:  # fmt: skip
    check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if min(left_window_size, right_window_size) < -1:
        raise ModelError("left_window_size and right_window_size must be at least -1")
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    dtype = common_dtype(query, key)
    q = widen(b, _in_heads(b, query, q_num_heads, "q_num_heads"))
    present = [_in_heads(b, x, kv_num_heads, "kv_num_heads") for x in (key, value)]
    if past_key and past_value:
        present = [b.concat([past_key, present[0]], 2), b.concat([past_value, present[1]], 2)]
    k, v = (b.cast(x, q.dtype) for x in present)

    window = left_window_size, 0 if is_causal else right_window_size
    bias = _position_bias(b, q, b.dim(k, 2), past_key, lengths, window)
    if mask is not None:
        mask = mask_bias(b, mask, -np.inf, q.dtype) if mask.dtype == BOOL else b.cast(mask, q.dtype)
        mask = b.flatten(mask) if mask.shape == () else mask
        bias = b.add(_padded_mask(b, mask, b.dim(k, 2)) if node.version > 23 else mask, bias)

    q, scale = score_scale(b, q, 0) if scale is None else (q, scale)
    precision, shown = _softmax_type(softmax_precision, q.dtype), None
    if softcap or precision != q.dtype or node.wants(3):
        qk_outputs = _qk_outputs(b, _scores(b, q, k, scale), bias, softcap, precision)
        shown = b.cast(qk_outputs[qk_matmul_output_mode], dtype)
        y = b.matmul(qk_outputs[-1], _for_each_query_head(b, v, q))
    else:
        y = _without_hidden_rows(b, b.emit(p.ATTENTION, q, k, v, bias, scale=scale), bias)
    y = b.cast(y if _has_heads(query, q_num_heads) else merge_heads(b, y), dtype)
    return y, *present, shown


def _modified(b: Builder, x: Value, modifier: Subgraph | None) -> Value:
    results = modifier(b, [x]) if modifier else [x]
    if len(results) != 1:
        raise ModelError(f"score_mod and prob_mod must have one output, not {len(results)}")
    return results[0]


@converter("FlexAttention", versions=(1,), domain="ai.onnx.preview")
def flex_attention(
    b: Builder, query: Value, key: Value, value: Value, /, *, prob_mod: Subgraph | None = None,
    scale: float | None = None, score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:  # fmt: skip
    for x in (query, key, value):
        check_rank(x, 4, x.label)
    dtype = common_dtype(query, key, value)
    q, k, v = (widen(b, x) for x in (query, key, value))
    q, scale = score_scale(b, q, 0) if scale is None else (q, scale)
    scores = b.cast(_scores(b, q, k, scale), _softmax_type(softmax_precision, q.dtype))
    weights = b.emit(p.SOFTMAX, _modified(b, scores, score_mod), axis=-1, log=False)
    weights = b.cast(_modified(b, weights, prob_mod), q.dtype)
    return b.cast(b.matmul(weights, _for_each_query_head(b, v, q)), dtype)


@converter("RotaryEmbedding", versions=(23,))
def rotary_embedding(
    b: Builder, x: Value, cos_cache: Value, sin_cache: Value, position_ids: Value | None = None,
    /, *, interleaved: int = 0, num_heads: int | None = None, rotary_embedding_dim: int = 0,
) -> Value:  # fmt: skip
    if rotary_embedding_dim < 0 or rotary_embedding_dim % 2:
        raise ModelError(f"rotary_embedding_dim={rotary_embedding_dim} must be even and positive")
    heads = _in_heads(b, x, num_heads, "num_heads")
    pairs = b.div(b.sizes([rotary_embedding_dim or b.dim(heads, 3)]), 2)
    tables = []
    for cache in (cos_cache, sin_cache):
        rows = b.gather(cache, position_ids, 0) if position_ids else cache
        check_rank(rows, 3, f"the rows of {cache.label}")
        rows = checked(b, rows, at_most(b, pairs, b.dim(rows, 2)), f"{cache.label} is too narrow")
        tables.append(b.unsqueeze(b.slice(rows, 2, 0, pairs), [1]))
    y = b.emit(p.ROTARY, heads, *tables, interleaved=bool(interleaved))
    return y if _has_heads(x, num_heads) else merge_heads(b, y)
