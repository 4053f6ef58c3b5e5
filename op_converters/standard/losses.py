"""Classification losses."""

from quantir.op_converters.registry import Results, converter
from quantir.op_converters.shared.precision import rounded_once
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INDEX_TYPES, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank


@converter("NegativeLogLikelihoodLoss", versions=(12, 13, 22))
@rounded_once
def negative_log_likelihood(
    b: Builder, x: Value, target: Value, weight: Value | None = None, /, *,
    ignore_index: int | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    check_dtype(target, INDEX_TYPES, "the target")
    classes = b.cast(target, INT64)
    if ignore_index is None:
        counted = b.broadcast(b.constant(True), b.shape(classes))
    else:
        counted = b.emit(p.NOT, b.equal(classes, ignore_index))
        classes = b.where(counted, classes, 0)
    picked = b.squeeze(b.emit(p.GATHER_ELEMENTS, x, b.unsqueeze(classes, [1]), axis=1), [1])
    if weight is not None:
        check_rank(weight, 1, "the weight")
    weights = b.gather(weight, classes, 0) if weight else b.like(1, x)
    losses = b.where(counted, b.mul(b.emit(p.NEG, picked), weights), 0)
    if reduction == "none":
        return losses
    total = b.reduce(losses, p.Reduction.SUM)
    if reduction == "sum":
        return total
    return b.div(total, b.reduce(b.where(counted, weights, 0), p.Reduction.SUM))


@converter("SoftmaxCrossEntropyLoss", versions=(12, 13))
@rounded_once
def softmax_cross_entropy(
    b: Builder, scores: Value, labels: Value, weights: Value | None = None, /, *,
    ignore_index: int | None = None, reduction: str = "mean",
) -> Results:  # fmt: skip
    logs = b.emit(p.SOFTMAX, scores, axis=1, log=True)
    loss = negative_log_likelihood(
        b, logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logs
