"""The attention of decoder models: shared key heads, rotary positions and a key-value cache."""

import math

from quantir.op_converters.registry import MICROSOFT, Results, converter
from quantir.op_converters.shared.embeddings import rotary_tables
from quantir.op_converters.shared.heads import merge_heads, score_scale, split_heads
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value


def _positions(b: Builder, starts: Value, length: Value, total: Value, ids: Value | None) -> Value:
    """As [batch, length]. Of a prompt's position_ids only the first counts, as the schema says."""
    steps = b.arange(length)
    positions = b.add(b.unsqueeze(b.clamp(starts, 0), [1]), steps)
    if ids is None:
        return positions
    ids = b.reshape(ids, b.shape(positions))
    return b.where(b.less(length, total), ids, b.add(b.gather(b.flatten(ids), 0, 0), steps))


def _rotated_heads(
    b: Builder, query: Value, key: Value | None, value: Value | None, heads: int, shared: int,
    tables: tuple[Value, ...], interleaved: bool,
) -> tuple[Value, Value, Value]:  # fmt: skip
    def rotated(x: Value, tables: tuple[Value, ...]) -> Value:
        return b.emit(p.ROTARY, x, *tables, interleaved=interleaved) if tables else x

    if key and value:
        q, k = split_heads(b, query, heads), split_heads(b, key, shared)
        # The key is empty in a layer that reads another's cache.
        key_tables = tuple(b.slice(table, 2, 0, b.dim(key, 1)) for table in tables)
        return rotated(q, tables), rotated(k, key_tables), split_heads(b, value, shared)
    packed = split_heads(b, query, heads + 2 * shared)
    qk = rotated(b.slice(packed, 1, 0, heads + shared), tables)
    return b.slice(qk, 1, 0, heads), b.slice(qk, 1, heads), b.slice(packed, 1, heads + shared)


@converter("GroupQueryAttention", versions=(1,), domain=MICROSOFT)
def group_query_attention(
    b: Builder, query: Value, key: Value | None, value: Value | None, past_key: Value | None,
    past_value: Value | None, seqlens_k: Value, total_sequence_length: Value,
    cos_cache: Value | None = None, sin_cache: Value | None = None,
    position_ids: Value | None = None, attention_bias: Value | None = None,
    head_sink: Value | None = None, /, *, num_heads: int, kv_num_heads: int, causal: int = 1,
    do_rotary: int = 0, k_quant_type: str = "NONE", kv_cache_bit_width: int = 0,
    local_window_size: int = -1, qk_output: int = 0, rotary_interleaved: int = 0,
    scale: float = 0.0, sliding_window_cache: int = 0, smooth_softmax: int = 0,
    softcap: float = 0.0, v_quant_type: str = "NONE",
) -> Results:  # fmt: skip
    check_choice("k_quant_type", k_quant_type, ["NONE"])
    check_choice("v_quant_type", v_quant_type, ["NONE"])
    check_choice("kv_cache_bit_width", kv_cache_bit_width, [0])
    check_choice("qk_output", qk_output, [0])
    check_choice("sliding_window_cache", sliding_window_cache, [0])
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise ModelError(f"{num_heads} query heads cannot share {kv_num_heads} key heads")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ModelError(f"local_window_size={local_window_size} is invalid with causal={causal}")
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ModelError("a key and its value must be given together")
    length = b.dim(query, 1)
    total = b.scalar(b.cast(total_sequence_length, INT64), "total_sequence_length")
    ends = b.add(b.flatten(b.cast(seqlens_k, INT64)), 1)
    # A step that makes up the whole sequence is a prompt, which may be padded on the right.
    starts = b.mul(b.sub(ends, length), b.cast(b.less(length, total), INT64))
    tables: tuple[Value, ...] = ()
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ModelError("do_rotary=1 needs cos_cache and sin_cache")
        positions = _positions(b, starts, length, total, position_ids)
        tables = rotary_tables(b, cos_cache, sin_cache, positions)
    q, k, v = _rotated_heads(
        b, query, key, value, num_heads, kv_num_heads, tables, rotary_interleaved == 1
    )
    q, scale = score_scale(b, q, scale)
    past = past_key or b.slice(k, 2, 0, 0), past_value or b.slice(v, 2, 0, 0)
    sinks = head_sink or b.like(0 if smooth_softmax == 1 else -math.inf, q)
    operands = (q, k, v, *past, starts, ends, total, sinks, attention_bias)
    softcap, window = softcap if softcap > 0 else 0.0, max(local_window_size, 0)
    options = {"scale": scale, "softcap": softcap, "causal": bool(causal), "window": window}
    result, *caches = b.emit_many(p.CACHED_ATTENTION, *operands, **options)
    return merge_heads(b, result), *caches
