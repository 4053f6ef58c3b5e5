"""Rules that bring a quantized layer's product to a plain one, with the weights on the right."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, operation, rule, scalar
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.passes.qdq.operands import has_codes
from quantir.runtime.passes.qdq.stored import is_stored


@rule(p.EINSUM("a", "b"))
def _as_matrix_product(b: Rewriter, match: Match) -> tuple[Value, ...] | None:
    op = match.root
    if not all(has_codes(b, x) for x in op.inputs if x.constant is None) or len(op.inputs) > 2:
        return None
    terms, arrow, result = op.attributes["equation"].partition("->")
    if is_stored(op.inputs[0], b.uses):
        equation = ",".join(terms.split(",")[::-1]) + arrow + result
        op = b.uses.producers.get(b.emit(p.EINSUM, *op.inputs[::-1], equation=equation), op)
    return b.decompose(op)


@rule(p.MATMUL("x", "w"))
def _with_a_row(b: Rewriter, match: Match) -> Value | None:
    x, w = match["x"], match["w"]
    if len(x.shape or ()) != 1 or len(w.shape or ()) != 2 or not has_codes(b, x):
        return None
    return b.squeeze(b.matmul(b.unsqueeze(x, [0]), w), [0])


@rule(p.ADD(p.MATMUL("w", "x").named("product"), "bias"))
def _with_the_weights_last(b: Rewriter, match: Match) -> Value | None:
    """A bias goes by the columns of an integer product."""
    w, x, bias = match["w"], match["x"], match["bias"]
    if [is_stored(each, b.uses) for each in (w, x, bias)] != [True, False, True]:
        return None
    if len(w.shape or ()) != 2 or len(x.shape or ()) < 2 or len(bias.shape or ()) < 2:
        return None
    if bias.dim(-2) == 1 or not has_codes(b, x):
        return None
    origin, b.origin = b.origin, match.op("product").origin
    product = b.move_axis(b.matmul(b.move_axis(x, -1, -2), b.move_axis(w, -1, -2)), -1, -2)
    b.origin = origin
    return b.add(product, bias)


_MEAN = (p.REDUCE("x", kind=p.Reduction.MEAN) | p.AVERAGE_POOL("x")).named("mean")


@rule(p.QUANTIZE(operation([p.MUL, p.DIV], _MEAN, scalar("factor")).named("real"), scalar("scale")))
def _factor_in_the_scale(b: Rewriter, match: Match) -> Value | None:
    op, factor = match.root, match["factor"].scalar() or 0
    if not (0 < factor < np.inf and has_codes(b, match["x"])) or op.attributes["fixed"]:
        return None
    undo = b.div if match.op("real").primitive is p.MUL else b.mul
    scale = undo(match["scale"], match["factor"])
    return b.emit(p.QUANTIZE, match["mean"], scale, op["y_zero_point"], **op.attributes)


@rule(p.MAX(p.DEQUANTIZE("codes").named("real").shared(), scalar("bound")))
def _unfenced(b: Rewriter, match: Match) -> Value | None:
    """The fence that keeps OpenVINO from narrowing codes of 16 bits."""
    is_fence = match["bound"].scalar() == -np.inf and not match["bound"].shape
    return match["real"] if is_fence and match["codes"].dtype.itemsize == 2 else None


RULES = _as_matrix_product, _with_a_row, _with_the_weights_last, _factor_in_the_scale, _unfenced
