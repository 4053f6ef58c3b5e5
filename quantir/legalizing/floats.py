"""Says quantized arithmetic in float32, for a back end that has no operator for it."""

import ml_dtypes
import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import require, stored
from quantir.runtime.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    bit_width,
    integer_range,
    is_float,
    is_integer,
    working_type,
)
from quantir.runtime.primitives.quantized.scale_layouts import aligned

INTEGER_PRODUCTS = p.CONV_INTEGER, p.MATMUL_INTEGER
_SUMS = ir.operation(INTEGER_PRODUCTS).named("sums").shared()
_CLAMPED = p.MIN(p.MAX(_SUMS, ir.constant()), ir.constant())


class InFloats(ir.Rule[ir.Value]):
    """A rule that can move a code by a step. `select` lists each node that it is applied to."""


def _centered(b: ir.Builder, codes: ir.Value, zero_point: ir.Value) -> ir.Value:
    real = b.cast(codes, FLOAT32)
    return real if zero_point.scalar() == 0 else b.sub(real, b.cast(zero_point, FLOAT32))


def _codes(b: ir.Builder, steps: ir.Value, zero_point: ir.Value) -> ir.Value:
    require(is_integer(zero_point.dtype), f"its codes are {zero_point.dtype}")
    codes = b.add(b.emit(p.ROUND, steps), b.cast(zero_point, steps.dtype))
    if zero_point.dtype != INT32:
        low, high = integer_range(zero_point.dtype)
        codes = b.where(b.less(low, codes), b.clamp(codes, None, high), low)  # NaN is the lowest
    return b.cast(codes, zero_point.dtype)


def _parameters(b: ir.Builder, op: ir.Op) -> list[ir.Value]:
    require(op["x"].shape is not None, "its rank is known only at run time")
    return [aligned(b, each, op["x"], op.attributes["blocks"]) for each in op.inputs[1:]]


@ir.rule(p.QUANTIZE("x"))
def _quantize(b: ir.Builder, match: ir.Match) -> ir.Value:
    scale, zero_point = _parameters(b, match.root)
    steps = b.cast(b.div(match["x"], scale), working_type(scale.dtype))
    if is_integer(zero_point.dtype):
        return _codes(b, steps, zero_point)
    offset = b.cast(zero_point, steps.dtype)
    steps = b.where(b.equal(offset, 0), steps, b.add(steps, offset))  # keeps the sign of zero
    if match.root.attributes["saturate"]:
        largest = float(ml_dtypes.finfo(zero_point.dtype).max)
        steps = b.clamp(steps, -largest, largest)
    return b.cast(steps, zero_point.dtype)


@ir.rule(p.DEQUANTIZE("x"))
def _dequantize(b: ir.Builder, match: ir.Match) -> ir.Value:
    x, (scale, zero_point) = match["x"], _parameters(b, match.root)
    real = working_type(scale.dtype)
    if zero_point.constant is None or zero_point.constant.any():
        exact = INT64 if x.dtype == INT32 else real
        x = b.sub(b.cast(x, exact), b.cast(zero_point, exact))
    return b.cast(b.mul(b.cast(x, real), b.cast(scale, real)), scale.dtype)


@ir.rule(ir.operation(ir.Trait.WIDENS) | ir.operation((p.CUMULATE, p.RANGE)))
def halves_in_float32(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """The IR rounds an operation's result to float16 or bfloat16 once, and none of its steps."""
    op = match.root
    halves = [x for x in op.inputs if x.dtype.name in ("float16", "bfloat16")]
    if not halves:
        return None
    operands = (b.cast(x, FLOAT32) if x in halves else x for x in op.inputs)
    return b.cast(b.emit(op.primitive, *operands, **op.attributes), op.output.dtype)


@ir.rule(p.QUANTIZE(ir.operation((p.ADD, p.SUB)).named("sum")))
def rounded_products(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A fused multiply-add would move codes at a tie, so a product goes by way of its bits."""
    op, total = match.root, match.op("sum")
    products = [x for x in total.inputs if match.uses.made_by(x, p.MUL)]
    if not products:
        return None

    def rounded(x: ir.Value) -> ir.Value:
        bits = b.emit(p.BITCAST, x, dtype=np.dtype(f"int{bit_width(x.dtype)}"))
        return b.emit(p.BITCAST, bits, dtype=x.dtype)

    terms = (rounded(x) if x in products else x for x in total.inputs)
    return b.emit(p.QUANTIZE, b.emit(total.primitive, *terms), *op.inputs[1:], **op.attributes)


def _is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


@ir.rule(p.CAST("x"))
def narrow_floats_by_table(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A cast from or to a float of 8 or 4 bits looks its result up."""
    x, dtype = match["x"], match.root.output.dtype
    if _is_narrow_float(x.dtype) and (bits := bit_width(x.dtype)) in (4, 8):
        values = np.arange(2**bits, dtype=np.uint8).view(x.dtype).astype(FLOAT32)
        codes = b.emit(p.BITCAST, x, dtype=np.dtype(f"uint{bits}"))
        return b.cast(b.gather(b.constant(values), b.cast(codes, INT32), 0), dtype)
    if not _is_narrow_float(dtype) or x.dtype == FLOAT64:  # which would be rounded twice
        return None
    # The upper 16 bits settle the code, if the last also says whether any lower one is set.
    uppers = (np.arange(2**16, dtype=np.uint32) << 16).view(FLOAT32)
    with np.errstate(all="ignore"):
        table = b.constant(p.CAST.compute(uppers, dtype=dtype))
    word = b.emit(p.BITCAST, b.cast(x, FLOAT32), dtype=np.dtype(np.uint32))
    has_lower = b.binary(p.MIN, b.binary(p.AND, word, 2**16 - 1), 1)
    return b.gather(table, b.cast(b.binary(p.OR, b.div(word, 2**16), has_lower), INT32), 0)


def _sums(b: ir.Builder, match: ir.Match) -> ir.Value:
    op = match.op("sums")
    w_zero_point = op["w_zero_point"]
    if op.primitive is p.CONV_INTEGER:
        w_zero_point = b.reshape(w_zero_point, [-1, *[1] * (op["w"].rank - 1)])
    operands = _centered(b, op["x"], op["x_zero_point"]), _centered(b, op["w"], w_zero_point)
    sums = b.emit(op.primitive.base, *operands, **op.attributes)
    return b.add(sums, b.cast(op["bias"], FLOAT32) if "bias" in op.operands else None)


def _joining_a_sum(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A residual is added to a layer's sums, so those are needed as integers."""
    reader = match.root
    while len(readers := match.uses.readers(reader.output)) == 1 and reader.output.dtype == INT32:
        (reader,) = readers
        if reader.primitive in (p.ADD, p.SUB):
            return b.cast(b.emit(p.ROUND, _sums(b, match)), INT32)
    return None


def _rescale(b: ir.Builder, match: ir.Match) -> ir.Value:
    """Floats need no clamp before it."""
    op = match.root
    x = _sums(b, match) if "sums" in match.values else op["x"]
    factor = np.ldexp(stored(op["multiplier"]), op.attributes["left_shift"] - stored(op["shift"]))
    steps = b.mul(_centered(b, x, op["x_zero_point"]), b.constant(factor, FLOAT32))
    return _codes(b, steps, op["y_zero_point"])


def _requantize(b: ir.Builder, match: ir.Match) -> ir.Value:
    op = match.root
    sums = _sums(b, match) if "sums" in match.values else b.cast(op["sums"], FLOAT32)
    factor = b.div(b.mul(op["x_scale"], op["w_scale"]), op["y_scale"])
    return _codes(b, b.mul(sums, factor), op["y_zero_point"])


def _softmax(b: ir.Builder, match: ir.Match) -> ir.Value:
    attributes, (low, _) = match.root.attributes, integer_range(match.root.output.dtype)
    scores = b.mul(b.cast(match["x"], FLOAT32), min(attributes["x_scale"], 32))
    shares = b.emit(p.SOFTMAX, scores, axis=attributes["axis"], log=False)
    return _codes(b, b.mul(shares, -2 * low), b.like(low, match.root.output))


conversions = _quantize, _dequantize
"""`quantize` and `dequantize` in plain arithmetic, which changes no result."""

products_in_floats = InFloats(p.RESCALE(_SUMS | _CLAMPED), _rescale)
layers_in_floats = (
    InFloats(p.CAST(_SUMS, dtype=FLOAT32), _sums),
    InFloats(_SUMS, _joining_a_sum),
    InFloats(p.RESCALE("x"), _rescale),
    InFloats(p.REQUANTIZE(_SUMS | "x"), _requantize),
    InFloats(p.INTEGER_SOFTMAX("x"), _softmax),
)
