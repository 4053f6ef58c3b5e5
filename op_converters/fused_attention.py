"""Multi-head attention and rotary embedding, as ONNX Runtime's optimizers write them."""

from typing import NamedTuple

import ml_dtypes

from quantir.op_converters.checks import checked
from quantir.op_converters.heads import (
    at_most,
    attend,
    mask_bias,
    merge_heads,
    rotation_tables,
    split_heads,
    unpadded_keys,
)
from quantir.op_converters.parameters import per_tensor
from quantir.op_converters.precision import rounded_once
from quantir.op_converters.quantized_matmul import integer_product, real_product
from quantir.op_converters.registry import MICROSOFT, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank
from quantir.runtime.ir.types import Ints, equal_dim


class _Masking(NamedTuple):
    """What is added to the scores. A key of padding is not left out: it gets `penalty`."""

    padding: Value | None
    unidirectional: int
    penalty: float
    bias: Value | None = None
    broadcasts: bool = False
    """Whether `padding` may be a single column."""


def _score_bias(
    b: Builder, masking: _Masking, q: Value, k: Value, past: Value | None
) -> Value | None:
    batch, length = b.dim(q, 0), b.dim(q, 2)
    keys = b.add(b.dim(k, 2), past and b.dim(past, 2))
    bias = b.like(0, q)
    if masking.padding is not None:
        visible = unpadded_keys(
            b, masking.padding, batch, length, keys, broadcasts=masking.broadcasts
        )
        bias = mask_bias(b, visible, masking.penalty, q.dtype)
    if masking.unidirectional:
        aligned = b.emit(p.OR, b.equal(b.dim(k, 2), length), b.equal(length, 1))
        earlier = checked(b, b.sub(keys, length), aligned, "unidirectional=1 needs a key per query")
        causal = at_most(b, b.arange(keys), b.unsqueeze(b.add(b.arange(length), earlier), [1]))
        bias = b.where(causal, bias, float(ml_dtypes.finfo(q.dtype).min))
    elif masking.padding is None:
        return masking.bias
    return b.add(bias, masking.bias)


def _attend_with_past(
    b: Builder, q: Value, k: Value, v: Value, past: tuple[Value, Value] | None, masking: _Masking,
    scale: float,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """The output, then all the keys and all the values."""
    bias = _score_bias(b, masking, q, k, past[0] if past else None)
    if past:
        k, v = b.concat([past[0], k], 2), b.concat([past[1], v], 2)
    return attend(b, q, k, v, bias, scale), k, v


def _self_attention(
    b: Builder, projected: Value, widths: Ints | None, heads: int, past: Value | None,
    masking: _Masking, scale: float,
) -> Results:  # fmt: skip
    """`projected` holds query, key and value side by side, and `past` stacks key and value."""
    if widths is None:
        packed = split_heads(b, projected, 3 * heads)
        q, k, v = (b.slice(packed, 1, i * heads, (i + 1) * heads) for i in range(3))
    else:
        check_rank(projected, 3, "the input")
        if len(widths) != 3 or min(widths) < 1:
            raise ModelError(f"qkv_hidden_sizes={list(widths)} must be three positive sizes")
        equal_dim(projected.size(2), sum(widths), "the weight's width and qkv_hidden_sizes")
        parts = (b.slice(projected, 2, sum(widths[:i]), sum(widths[: i + 1])) for i in range(3))
        q, k, v = (split_heads(b, part, heads) for part in parts)
    halves = None
    if past is not None:
        check_rank(past, 5, "the past")
        halves = b.gather(past, 0, 0), b.squeeze(b.slice(past, 0, 1), [0])
    y, k, v = _attend_with_past(b, q, k, v, halves, masking, scale)
    if widths is not None and widths[1] != widths[2]:
        return [y]  # keys and values of different sizes cannot be stacked
    return y, b.concat([b.unsqueeze(k, [0]), b.unsqueeze(v, [0])], 0)


@converter("Attention", versions=(1,), domain=MICROSOFT)
@rounded_once
def attention(
    b: Builder, x: Value, weights: Value, bias: Value | None = None,
    mask_index: Value | None = None, past: Value | None = None,
    attention_bias: Value | None = None, /, *, num_heads: int, do_rotary: int = 0,
    mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints | None = None, rotary_embedding_dim: int = 0, scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:  # fmt: skip
    check_choice("do_rotary", do_rotary, [0])  # so rotary_embedding_dim has no effect
    check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    check_rank(weights, 2, "the weight")
    projected = b.add(b.matmul(x, weights), bias)
    masking = _Masking(
        mask_index, unidirectional, mask_filter_value, attention_bias, broadcasts=True
    )
    return _self_attention(b, projected, qkv_hidden_sizes, num_heads, past, masking, scale)


@converter("QAttention", versions=(1,), domain=MICROSOFT)
def qattention(
    b: Builder, x: Value, weight: Value, bias: Value, input_scale: Value, weight_scale: Value,
    mask_index: Value | None = None, input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None, past: Value | None = None, /, *, num_heads: int,
    do_rotary: int = 0, mask_filter_value: float = -10000.0, past_present_share_buffer: int = 0,
    scale: float = 0.0, unidirectional: int = 0,
) -> Results:  # fmt: skip
    check_choice("do_rotary", do_rotary, [0])
    check_choice("past_present_share_buffer", past_present_share_buffer, [0])
    check_rank(weight, 2, "the weight")
    for operand in (x, weight):
        check_dtype(operand, EIGHT_BIT, operand.label)
    x_scale, x_zero_point = per_tensor(b, input_scale, input_zero_point, x.dtype)
    sums = integer_product(b, x, x_zero_point, weight, weight_zero_point)
    projected = b.add(real_product(b, sums, x_scale, weight_scale), b.cast(bias, FLOAT32))
    masking = _Masking(mask_index, unidirectional, mask_filter_value, broadcasts=True)
    past = past and b.cast(past, FLOAT32)
    results = _self_attention(b, projected, None, num_heads, past, masking, scale)
    return [y and b.cast(y, bias.dtype) for y in results]


def _has_rank(x: Value, rank: int) -> bool:
    return x.shape is not None and x.rank == rank


def _unpacked(b: Builder, packed: Value, count: int) -> list[Value]:
    """[batch, length, heads, count, size] as that many [batch, length, heads * size]."""
    check_rank(packed, 5, f"the packed tensor {packed.label}")
    equal_dim(packed.size(3), count, "the packed and the expected number of tensors")
    return [merge_heads(b, b.move_axis(b.gather(packed, i, 3), 2, 1)) for i in range(count)]


def _projections(
    b: Builder, query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    """MultiHeadAttention's query, key and value with their biases, split into heads."""
    if value is None:
        query, key, value = (query, *_unpacked(b, key, 2)) if key else _unpacked(b, query, 3)
    if key is None:
        raise ModelError("a value needs its key")
    operands = [query, key, value]
    # A key and value that come in heads are an earlier step's, and have had their biases added.
    in_heads = operands[1:] if _has_rank(key, 4) else []
    for x in in_heads:
        equal_dim(x.dim(1), heads, f"num_heads and the heads of {x.label}")
    start = b.constant(0, INT64)
    results = []
    if bias is not None:
        check_rank(bias, 1, "the bias")
        last = b.mul(b.dim(value, 3), heads) if in_heads else b.dim(value, 2)
        fits = b.equal(b.dim(bias, 0), b.add(b.mul(b.dim(query, 2), 2), last))
        bias = checked(b, bias, fits, "the bias does not fit query, key and value")
    for x in operands[: 3 - len(in_heads)]:
        end = b.add(start, b.dim(x, 2))
        results.append(split_heads(b, b.add(x, bias and b.slice(bias, 0, start, end)), heads))
        start = end
    return results + in_heads


@converter("MultiHeadAttention", versions=(1,), domain=MICROSOFT)
@rounded_once
def multi_head_attention(
    b: Builder, query: Value, key: Value | None = None, value: Value | None = None,
    bias: Value | None = None, key_padding_mask: Value | None = None,
    attention_bias: Value | None = None, past_key: Value | None = None,
    past_value: Value | None = None, /, *, num_heads: int, mask_filter_value: float = -10000.0,
    scale: float = 0.0, unidirectional: int = 0,
) -> Results:  # fmt: skip
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    q, k, v = _projections(b, query, key, value, bias, num_heads)
    past = (past_key, past_value) if past_key and past_value else None
    masking = _Masking(key_padding_mask, unidirectional, mask_filter_value, attention_bias)
    return _attend_with_past(b, q, k, v, past, masking, scale)


@converter("RotaryEmbedding", versions=(1,), domain=MICROSOFT)
def rotary_embedding(
    b: Builder, x: Value, position_ids: Value, cos_cache: Value, sin_cache: Value, /, *,
    interleaved: int = 0, is_packed_batching: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: float = 1.0,
) -> Value:  # fmt: skip
    check_choice("is_packed_batching", is_packed_batching, [0])
    check_choice("scale", scale, [1.0])
    rotated = 2 * cos_cache.size(1)
    if rotary_embedding_dim not in (0, rotated):
        raise UnsupportedError(
            f"rotary_embedding_dim={rotary_embedding_dim} must be twice the caches' width"
        )
    heads = x if x.rank == 4 else split_heads(b, x, num_heads or x.size(2) // rotated)
    if not rotary_embedding_dim:
        equal_dim(heads.dim(3), rotated, "the head size and twice the caches' width")
    length = b.dim(heads, 2)
    if position_ids.rank < 2:  # just the first position
        first = b.scalar(position_ids, "position_ids of rank 1")
        positions = b.unsqueeze(b.add(b.arange(length), first), [0])
    else:
        fits = b.equal(b.dim(position_ids, 1), length)
        positions = checked(b, position_ids, fits, "position_ids must have one entry per token")
    tables = rotation_tables(b, cos_cache, sin_cache, positions)
    y = b.emit(p.ROTARY, heads, *tables, interleaved=bool(interleaved))
    return y if x.rank == 4 else merge_heads(b, y)
