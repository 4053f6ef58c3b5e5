"""Layer normalization fused with a residual sum or with BERT's embeddings."""

from collections.abc import Callable, Sequence

from quantir.op_converters.checks import checked
from quantir.op_converters.heads import rows_of
from quantir.op_converters.norms import widen
from quantir.op_converters.parameters import per_tensor
from quantir.op_converters.registry import MICROSOFT, Node, Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints, check_broadcasts_to, normalize_axis


def _normalized(
    b: Builder, x: Value, gamma: Value, beta: Value | None, epsilon: float, *, center: bool = True,
    axes: Ints = (-1,),
) -> Value:  # fmt: skip
    check_broadcasts_to(gamma.shape, x.shape, "the scale")
    y = b.emit(p.NORMALIZE, x, axes=axes, epsilon=epsilon, center=center)
    return b.add(b.mul(y, b.cast(gamma, x.dtype)), beta and b.cast(beta, x.dtype))


def _inverse_deviation(b: Builder, centered: Value, axes: Ints, epsilon: float) -> Value:
    variance = b.reduce(b.mul(centered, centered), p.Reduction.MEAN, axes, keepdims=True)
    return b.div(1, b.emit(p.SQRT, b.add(variance, epsilon)))


@converter("SimplifiedLayerNormalization", versions=(1,))
def simplified_layer_normalization(
    b: Builder, x: Value, scale: Value, /, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Results:  # fmt: skip
    axes = (-1,) if axis == -1 else tuple(range(normalize_axis(axis, x.rank), x.rank))
    wide = widen(b, x)
    y = _normalized(b, wide, scale, None, epsilon, center=False, axes=axes)
    inverse = _inverse_deviation(b, wide, axes, epsilon)
    return b.cast(y, scale.dtype), b.cast(inverse, dtypes.from_onnx(stash_type))


def _skip_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None,
    node: Node, epsilon: float, *, center: bool,
) -> Results:  # fmt: skip
    check_broadcasts_to(skip.shape, x.shape, "the skip input")
    total = b.add(b.add(widen(b, x), widen(b, skip)), bias and widen(b, bias))
    y = _normalized(b, total, gamma, beta, epsilon, center=center)
    mean = inverse = None
    if node.wants(1) or node.wants(2):
        mean = b.reduce(total, p.Reduction.MEAN, [-1], keepdims=True)
        mean = mean if center else b.broadcast(b.like(0, mean), b.shape(mean))
        inverse = _inverse_deviation(b, b.sub(total, mean), (-1,), epsilon)
    return b.cast(y, x.dtype), mean, inverse, b.cast(total, x.dtype)


@converter("SkipLayerNormalization", versions=(1,), domain=MICROSOFT)
def skip_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, beta: Value | None = None,
    bias: Value | None = None, /, *, node: Node, epsilon: float = 1e-12,
) -> Results:  # fmt: skip
    return _skip_normalization(b, x, skip, gamma, beta, bias, node, epsilon, center=True)


@converter("SkipSimplifiedLayerNormalization", versions=(1,), domain=MICROSOFT)
def skip_simplified_layer_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, bias: Value | None = None, /, *, node: Node,
    epsilon: float = 1e-12,
) -> Results:  # fmt: skip
    return _skip_normalization(b, x, skip, gamma, None, bias, node, epsilon, center=False)


def _like_tokens(b: Builder, x: Value, input_ids: Value, first_axis: int = 0) -> Value:
    check_rank(x, 2, x.label)
    fits = b.equal(b.shape(x, first_axis), b.shape(input_ids, first_axis))
    return checked(b, x, fits, f"{x.label} does not have the shape of input_ids")


def _embedding_sum(
    b: Builder, input_ids: Value, position_ids: Value | None, segment_ids: Value | None,
    tables: Sequence[Value | None], real: Callable[[int, Value], Value],
) -> Value:  # fmt: skip
    """Word, position and segment rows. `real` turns rows of the n-th table into floats."""
    check_rank(input_ids, 2, "input_ids")
    if (segment_ids is None) != (tables[2] is None):
        raise ModelError("segment_ids and segment_embedding must be given together")
    indices = (
        input_ids,
        _like_tokens(b, position_ids, input_ids, 1)
        if position_ids
        else b.arange(b.dim(input_ids, 1)),
        segment_ids and _like_tokens(b, segment_ids, input_ids),
    )
    word, position, *segment = (
        real(n, rows_of(b, table, ids))
        for n, (table, ids) in enumerate(zip(tables, indices, strict=True))
        if table and ids
    )
    return b.add(b.add(word, position), segment[0] if segment else None)


def _token_counts(b: Builder, mask: Value | None, input_ids: Value) -> Value:
    if mask is None:
        return b.broadcast(b.constant(0, INT32), [b.dim(input_ids, 0)])
    real = b.equal(_like_tokens(b, mask, input_ids), 1)
    return b.reduce(b.cast(real, INT32), p.Reduction.SUM, [1])


@converter("EmbedLayerNormalization", versions=(1,), domain=MICROSOFT)
def embed_layer_normalization(
    b: Builder, input_ids: Value, segment_ids: Value | None, word_embedding: Value,
    position_embedding: Value, segment_embedding: Value | None, gamma: Value, beta: Value,
    mask: Value | None = None, position_ids: Value | None = None, /, *, epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:  # fmt: skip
    check_choice("mask_index_type", mask_index_type, [0, 1])  # only a hint for shape inference
    tables = (word_embedding, position_embedding, segment_embedding)
    total = _embedding_sum(
        b, input_ids, position_ids, segment_ids, tables, lambda _, rows: widen(b, rows)
    )
    y = _normalized(b, total, gamma, beta, epsilon)
    dtype = word_embedding.dtype
    return b.cast(y, dtype), _token_counts(b, mask, input_ids), b.cast(total, dtype)


@converter("QEmbedLayerNormalization", versions=(1,), domain=MICROSOFT)
def qembed_layer_normalization(
    b: Builder, input_ids: Value, segment_ids: Value | None, word_embedding: Value,
    position_embedding: Value, segment_embedding: Value | None, gamma: Value, beta: Value,
    mask: Value | None, word_scale: Value, position_scale: Value, segment_scale: Value | None,
    gamma_scale: Value, beta_scale: Value, word_zero_point: Value, position_zero_point: Value,
    segment_zero_point: Value | None, gamma_zero_point: Value, beta_zero_point: Value, /, *,
    epsilon: float = 1e-12,
) -> Results:  # fmt: skip
    tables = (word_embedding, position_embedding, segment_embedding)
    parameters = (
        (word_scale, word_zero_point),
        (position_scale, position_zero_point),
        (segment_scale, segment_zero_point),
    )

    def real(codes: Value, scale: Value | None, zero_point: Value | None) -> Value:
        if scale is None:
            raise ModelError("segment_embedding needs its scale")
        return b.dequantize(codes, *per_tensor(b, scale, zero_point, codes.dtype))

    total = _embedding_sum(
        b, input_ids, None, segment_ids, tables, lambda n, rows: real(rows, *parameters[n])
    )
    gain, shift = (
        real(gamma, gamma_scale, gamma_zero_point),
        real(beta, beta_scale, beta_zero_point),
    )
    return _normalized(b, total, gain, shift, epsilon), _token_counts(b, mask, input_ids)
