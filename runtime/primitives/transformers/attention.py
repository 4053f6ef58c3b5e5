"""The two steps of attention that are slow when composed from smaller primitives."""

from collections.abc import Iterator

import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT_TYPES, Array, widened, working_type
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import (
    Accuracy,
    Primitive,
    Trait,
    check_dtype,
    check_rank,
    common_dtype,
)
from quantir.runtime.ir.types import TensorType, check_broadcasts_to, equal_dim
from quantir.runtime.primitives.linear import multiply_matrices
from quantir.runtime.primitives.reduction import SOFTMAX, softmax

_BLOCK_SCORES = 1 << 20
_FEWEST_QUERIES = 32  # thinner products waste BLAS


def attention_type(
    q: Value, k: Value, v: Value, bias: Value | None = None, *, scale: float
) -> TensorType:
    check_dtype(q, FLOAT_TYPES, "the query")
    for operand in (q, k, v):
        check_rank(operand, 4, "query, key and value")
        equal_dim(operand.dim(0), q.dim(0), "the batch sizes of query, key and value")
    heads, shared = q.dim(1), equal_dim(k.dim(1), v.dim(1), "the head counts of key and value")
    if isinstance(heads, int) and isinstance(shared, int) and (not shared or heads % shared):
        raise ModelError(f"{heads} query heads cannot share {shared} key heads")
    keys = equal_dim(k.dim(2), v.dim(2), "the lengths of key and value")
    equal_dim(q.dim(3), k.dim(3), "the head sizes of query and key")
    if bias is not None:
        check_broadcasts_to(bias.shape, (q.dim(0), heads, q.dim(2), keys), "the attention mask")
    return TensorType(common_dtype(q, k, v, bias), (q.dim(0), heads, q.dim(2), v.dim(3)))


def query_blocks(q: Array, keys: int) -> Iterator[slice]:
    """Runs of queries whose scores are few enough to keep memory linear in the length."""
    batch, heads, length, _ = q.shape
    count = max(_FEWEST_QUERIES, _BLOCK_SCORES // max(1, batch * heads * keys))
    return (slice(start, start + count) for start in range(0, length, count))


def grouped_product(x: Array, y: Array) -> Array:
    """`x @ y`, where consecutive heads of `x` share one of `y`."""
    batch, heads, length, size = x.shape
    shared = y.shape[1]
    product = multiply_matrices(x.reshape(batch, shared, heads // shared * length, size), y)
    return product.reshape(batch, heads, length, y.shape[3])


def _attention(q: Array, k: Array, v: Array, bias: Array | None = None, *, scale: float) -> Array:
    result, keys = np.empty((*q.shape[:3], v.shape[3]), q.dtype), k.shape[2]
    k, v = widened(k).swapaxes(2, 3), widened(v)
    for rows in query_blocks(q, keys):
        scores = grouped_product(widened(q[:, :, rows]), k)
        scores *= scale
        if bias is not None:
            scores += np.broadcast_to(bias, (*q.shape[:3], keys))[:, :, rows]
        result[:, :, rows] = grouped_product(softmax(scores, axis=3), v)
    return result


def repeat_heads(b: Builder, x: Value, q: Value) -> Value:
    """Keys or values with a head for each of the query's."""
    if q.dim(1) is not None and q.dim(1) == x.dim(1):
        return x
    heads = b.dim(q, 1)
    return b.gather(x, b.div(b.arange(heads), b.div(heads, b.dim(x, 1))), 1)


def _decompose_attention(
    b: Builder, q: Value, k: Value, v: Value, bias: Value | None = None, *, scale: float
) -> Value:
    k, v = repeat_heads(b, k, q), repeat_heads(b, v, q)
    wide = working_type(q.dtype)
    scores = b.matmul(b.cast(q, wide), b.transpose(b.cast(k, wide), (0, 1, 3, 2)))
    scores = b.add(scores if scale == 1 else b.mul(scores, scale), bias and b.cast(bias, wide))
    weights = b.emit(SOFTMAX, scores, axis=3, log=False)
    return b.cast(b.matmul(weights, b.cast(v, wide)), q.dtype)


ATTENTION = Primitive(
    "attention",
    attention_type,
    _attention,
    decompose=_decompose_attention,
    traits=Trait.PRODUCT | Trait.COSTLY | Trait.WIDENS,
    terms=lambda op: op["k"].size(2),
    accuracy=Accuracy.SUM,
    meaning="`softmax(scale * q @ k.T + bias) @ v` over [batch, heads, length, size]. Consecutive"
    " query heads share a key head when there are fewer of those.",
)


def _rotary_type(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> TensorType:
    check_dtype(x, FLOAT_TYPES, "the input")
    check_rank(x, 4, "the rotated tensor")
    pairs, size = equal_dim(cos.dim(-1), sin.dim(-1), "the widths of cos and sin"), x.dim(3)
    if isinstance(pairs, int) and isinstance(size, int) and 2 * pairs > size:
        raise ModelError(f"{pairs} rotated pairs do not fit a head of size {size}")
    for table in (cos, sin):
        check_broadcasts_to(table.shape, (x.dim(0), x.dim(1), x.dim(2), pairs), "a rotation table")
    return TensorType(common_dtype(x, cos, sin), x.shape)


def _rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    pairs = cos.shape[-1]
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    real, imaginary, cos, sin = map(widened, (x[..., first], x[..., second], cos, sin))
    result = x.copy("K")
    result[..., first] = real * cos - imaginary * sin
    result[..., second] = imaginary * cos + real * sin
    return result


def _decompose_rotary(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    wide = working_type(x.dtype)
    data, cos, sin = (b.cast(value, wide) for value in (x, cos, sin))
    pairs = b.dim(cos, -1)
    end = b.mul(pairs, 2)
    if interleaved:
        real, imaginary = b.slice(data, 3, 0, end, 2), b.slice(data, 3, 1, end, 2)
    else:
        real, imaginary = b.slice(data, 3, 0, pairs), b.slice(data, 3, pairs, end)
    parts = [
        b.sub(b.mul(real, cos), b.mul(imaginary, sin)),
        b.add(b.mul(imaginary, cos), b.mul(real, sin)),
    ]
    if interleaved:
        stacked = b.concat([b.unsqueeze(part, [4]) for part in parts], 4)
        parts = [b.reshape(stacked, [b.shape(x, 0, 3), end])]
    if end.ints() != (x.dim(3),):
        parts.append(b.slice(data, 3, end))
    return b.cast(b.concat(parts, 3), x.dtype)


ROTARY = Primitive(
    "rotary",
    _rotary_type,
    _rotary,
    decompose=_decompose_rotary,
    traits=Trait.WIDENS,
    accuracy=Accuracy.BLEND,
    meaning="Turns each of the first pairs (a, b) along the last axis into `(a * cos - b * sin, b"
    " * cos + a * sin)`. With n entries in `cos`, a pair is two neighbours if"
    " `interleaved`, and otherwise lies n apart.",
)
