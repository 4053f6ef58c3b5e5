"""How far one operation's result may be from ours when it is computed correctly in another way.

The rules take float32 arithmetic for granted, and a narrower result rounds once more. With
e = 2^-23 and g(n) = (sqrt(n) + 4) e, the errors are:

- A product, convolution, sum or mean of n terms: g(n) of the sum of the terms' magnitudes.
- Add and Sub: 2 e of the operands' magnitudes.
- Dequantize, and a quantize after other arithmetic: 2 e of the code's and the zero point's.
- Softmax: g(n) + 8 e of the result, and the exponent's rounding.
- Normalization: g(n) of the result, times the mean square over the variance, as in one pass.
- Attention: the scores' error, times twice the largest value. A mask over a whole row adds its own.
- Resize, GridSample, RoiAlign, DFT and rotary embedding: (longest axis + 4) e of the largest input.
- Any other function: 8 e of the result, plus 8 e for those, such as Sigmoid and Log, that are
  differences from 1.
- An int32 bias that fusion cuts back: the amount that is cut.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT_TYPES, Array, integer_range, widened
from quantir.runtime.ir.graph import MAX_TRACKED, Op, Origin, Value
from quantir.runtime.ir.primitive import Accuracy, Trait
from quantir.runtime.primitives.quantized.quantization import dequantize, spread
from quantir.runtime.primitives.transformers.cached_attention import updated_caches

EPSILON = 2.0**-23
FUNCTION_ERROR = 8 * EPSILON
"""Of a result: what libraries' polynomials, or a reciprocal in place of a division, may cost."""

_RESCALING = (p.QUANTIZED_ADD, p.QUANTIZED_MEAN, p.REQUANTIZE)
_FIXED_FORMULAS = (
    *("QGemm", "QLinearAdd", "QLinearConcat", "QLinearConv", "QLinearGlobalAveragePool"),
    *("QLinearLeakyRelu", "QLinearMatMul", "QLinearSigmoid", "QLinearWhere"),
)


def has_fixed_formula(op: Op) -> bool:
    """Whether its node gives the same bits everywhere, whatever floats it uses on the way."""
    return op.origin is not None and op.origin.op_type in _FIXED_FORMULAS


def only_copies(op: Op) -> bool:
    """Whether each element of the result is one of an operand."""
    chooses = op.primitive.accuracy is Accuracy.EXACT and bool(op.carried)
    return chooses or Trait.MOVES in op.primitive.traits


def is_inexact(op: Op) -> bool:
    """Whether the operation has a `float_error`."""
    if op.output.dtype not in FLOAT_TYPES or op.primitive.accuracy is Accuracy.EXACT:
        return False
    if op.primitive is p.CAST:
        return op.output.dtype.itemsize < op["x"].dtype.itemsize
    # Only a QLinearMatMul of float8 codes has a float sum inside.
    return op.primitive is p.MATMUL or not has_fixed_formula(op)


def is_plain_dequantize(op: Op) -> bool:
    """Not one of blocks, whose zero points a kernel sums apart, so that even a zero weight errs."""
    return op.primitive is p.DEQUANTIZE and all(n == 1 for _, n in op.attributes["blocks"])


def is_weight(op: Op) -> bool:
    """Its rounding is part of the error of the sum that it enters."""
    return is_plain_dequantize(op) and op["x"].constant is not None


def stands_in_for_floats(op: Op) -> bool:
    """Whether it makes the codes of a fused QDQ group."""
    return op.primitive in _RESCALING and not has_fixed_formula(op)


def has_open_ties(op: Op) -> bool:
    """Whether it picks the level of a FakeQuantize, whose formula is in real numbers."""
    picks = op.primitive in (p.QUANTIZE, p.NEAREST_LEVEL)
    return picks and op.origin is not None and op.origin.op_type == "FakeQuantize"


def level_error(op: Op, operands: Sequence[Array]) -> Array:
    """What taking the steps of that formula in another order amounts to in its input."""
    x, first, second = operands[:3]
    if op.primitive is p.NEAREST_LEVEL:
        reach = _size(first) + _size(second)
    else:
        low, high = integer_range(op.output.dtype)
        reach = (high - low) * spread(_size(first), x.shape, op.attributes["blocks"])
    return np.asarray(np.broadcast_to(4 * EPSILON * reach, x.shape))


def as_defined(op: Op) -> Op:
    """The operation, held to its primitive's formula even if that stands in for floats."""
    return replace(op, origin=Origin(_FIXED_FORMULAS[0])) if stands_in_for_floats(op) else op


def sum_error(terms: float) -> float:
    """Of the sum of the terms' magnitudes. Roundings add up like a random walk, in any order."""
    return (math.sqrt(terms) + 4) * EPSILON  # the 4 is for the roundings of the terms themselves


def float_error(op: Op, operands: Sequence[Array], result: Array) -> Array:
    """An absolute error for each element of an inexact operation's first result."""
    size = _size(result)
    error = _wide_error(op, operands, size)
    if result.itemsize < 4:
        narrow = ml_dtypes.finfo(result.dtype)
        error = error + float(narrow.eps) * np.maximum(size, float(narrow.tiny))
    if _is_arithmetic(op) and result.size <= MAX_TRACKED:  # sizes, computed in floats
        error = np.where((size == np.rint(size)) & (size < 2**20), 0, error)
    return np.where(np.isfinite(size) & np.isfinite(error), error, 0)


def _is_arithmetic(op: Op) -> bool:
    return op.primitive.accuracy is Accuracy.ARITHMETIC and Trait.ELEMENTWISE in op.primitive.traits


def _size(x: Array) -> Array:
    return np.asarray(np.abs(widened(x)))


def _wide_error(op: Op, operands: Sequence[Array], size: Array) -> Any:
    primitive, x = op.primitive, operands[0] if operands else size
    if primitive in (p.ADD, p.SUB):
        return 2 * EPSILON * _size(x) + 2 * EPSILON * _size(operands[1])
    if primitive is p.DEQUANTIZE:  # the code and the zero point may be scaled separately
        zeros = np.zeros((), x.dtype)
        offset = dequantize(np.broadcast_to(zeros, x.shape), *operands[1:], **op.attributes)
        return 2 * EPSILON * (size + 2 * _size(offset))
    if primitive is p.SCALE_GROUPS:  # the two terms may cancel
        terms = _compute(
            op, _size(x.astype(np.float32)), _size(operands[1]), -_size(operands[2]), operands[3]
        )
        return 2 * EPSILON * terms
    if op.attributes.get("combine") is p.Combine.ADD:  # a scatter
        indices, updates = operands[1:]
        terms = _compute(op, np.ones(x.shape), indices, np.ones(updates.shape)).max(initial=0)
        return sum_error(terms) * _compute(op, _size(x), indices, _size(updates))
    if primitive is p.SOFTMAX:
        return _softmax_error(op, _size(x), size)
    if primitive is p.NORMALIZE:
        return _normalize_error(op, widened(x), size)
    if primitive is p.ATTENTION:
        return _attention_error(op, *operands)
    if primitive is p.CACHED_ATTENTION:
        return _attention_error(op, x, *updated_caches(*operands), *operands[9:])
    if primitive.accuracy is Accuracy.SUM and (count := _terms(op, operands, size)) is not None:
        summed = len(operands) if Trait.PRODUCT in primitive.traits else 1
        return sum_error(count) * _compute(op, *map(_size, operands[:summed]), *operands[summed:])
    if primitive.accuracy is Accuracy.BLEND:  # rounded coordinates cost more further out
        return (max(x.shape, default=0) + 4) * EPSILON * float(_size(x).max(initial=0))
    return FUNCTION_ERROR * (size + (primitive.accuracy is Accuracy.ABSOLUTE))


def _compute(op: Op, *operands: Array) -> Array:
    return np.asarray(op.primitive.compute(*operands, **op.attributes))


def _terms(op: Op, operands: Sequence[Array], result: Array) -> float | None:
    return replace(op, inputs=tuple(map(Value.of, operands)), outputs=(Value.of(result),)).terms


def _softmax_error(op: Op, x: Array, size: Array) -> Array:
    """An exponent's absolute error is the relative error of its power."""
    share = sum_error(x.shape[op.attributes["axis"]]) + FUNCTION_ERROR
    if op.attributes["log"]:
        return np.asarray(share + 2 * EPSILON * (x + size))
    return np.asarray((share - EPSILON * np.log(size)) * size)


def _normalize_error(op: Op, x: Array, size: Array) -> Array:
    """The variance may be taken in one pass, as the mean square less the squared mean."""
    axes = op.attributes["axes"]
    share = sum_error(math.prod(x.shape[axis] for axis in axes))
    if not op.attributes["center"]:
        return share * size
    variance = x.var(axes, keepdims=True) + op.attributes["epsilon"]
    growth = np.square(x).mean(axes, keepdims=True) / variance
    return np.asarray(share * (growth * size + np.sqrt(growth)))


def _attention_error(op: Op, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
    """Where all of a row is masked by a large number, adding that rounds the scores away."""
    lengths = [np.linalg.norm(widened(x), axis=3, keepdims=True) for x in (q, k)]
    largest = lengths[0] * lengths[1].max(initial=0) * abs(op.attributes["scale"])
    share = sum_error(q.shape[3]) * largest + sum_error(k.shape[2]) + FUNCTION_ERROR
    if bias is not None:
        top = np.atleast_1d(widened(bias)).max(-1, keepdims=True, initial=-np.inf)
        share = share + EPSILON * np.abs(top)
    peaks = _size(v).max(2, keepdims=True, initial=0).repeat(q.shape[1] // v.shape[1], 1)
    return np.asarray(2 * np.minimum(share, 1) * peaks)
