"""Layer normalization fused with a residual sum or with BERT's embeddings."""

from functools import reduce

from quantir.op_converters.registry import MICROSOFT, Node, Results, converter
from quantir.op_converters.shared.embeddings import bert_embeddings, token_counts
from quantir.op_converters.shared.precision import widen
from quantir.op_converters.shared.statistics import affine, normalized
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints, check_broadcasts_to, normalize_axis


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
    y = affine(b, normalized(b, wide, axes, epsilon, False), scale, None)
    inverse = _inverse_deviation(b, wide, axes, epsilon)
    return b.cast(y, scale.dtype), b.cast(inverse, dtypes.from_onnx(stash_type))


def _skip_normalization(
    b: Builder, x: Value, skip: Value, gamma: Value, beta: Value | None, bias: Value | None,
    node: Node, epsilon: float, *, center: bool,
) -> Results:  # fmt: skip
    check_broadcasts_to(skip.shape, x.shape, "the skip input")
    total = b.add(b.add(widen(b, x), widen(b, skip)), bias and widen(b, bias))
    y = affine(b, normalized(b, total, [-1], epsilon, center), gamma, beta)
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


@converter("EmbedLayerNormalization", versions=(1,), domain=MICROSOFT)
def embed_layer_normalization(
    b: Builder, input_ids: Value, segment_ids: Value | None, word_embedding: Value,
    position_embedding: Value, segment_embedding: Value | None, gamma: Value, beta: Value,
    mask: Value | None = None, position_ids: Value | None = None, /, *, epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:  # fmt: skip
    check_choice("mask_index_type", mask_index_type, [0, 1])  # only a hint for shape inference
    tables = (word_embedding, position_embedding, segment_embedding)
    rows = bert_embeddings(b, input_ids, position_ids, segment_ids, tables)
    total = reduce(b.add, (widen(b, x) for x in rows))
    y = affine(b, normalized(b, total, [-1], epsilon, True), gamma, beta)
    dtype = word_embedding.dtype
    return b.cast(y, dtype), token_counts(b, mask, input_ids), b.cast(total, dtype)
