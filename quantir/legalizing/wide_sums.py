"""Products of 16-bit codes, for a back end whose 48-bit sums must go straight into a rescale."""

from dataclasses import replace

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.floats import layers_in_floats, products_in_floats
from quantir.legalizing.operands import sizes, stored
from quantir.legalizing.selection import INSTRUCTION
from quantir.runtime.ir.dtypes import INT8, INT16, INT32, INT64

_COLUMN = p.Window((1, 1), (1, 1), (1, 1), (0,) * 4)
_IS_WIDE = ir.Pattern(test=lambda value: value.dtype == INT64)


def _is_dense(op: ir.Op) -> bool:
    return op.primitive is p.MATMUL_INTEGER and op["w"].dtype == INT8 and op["w"].rank == 2


def _lacks_an_operator(match: ir.Match) -> bool:
    if "sums" not in match.values or match["sums"].dtype != INT64:
        return False
    op, rescale = match.op("sums"), match.root
    zero_points = [op[f"{name}_zero_point"].constant for name in "xw"]
    has_bias = op.primitive is p.CONV_INTEGER or _is_dense(op)
    return not (
        rescale.primitive is p.RESCALE
        and all(set(sizes(x)[:-1]) <= {1} for x in rescale.inputs[1:])
        and all(each is not None and not np.ptp(each) for each in zero_points)
        and not any(op[n].dtype != INT8 and stored(op[f"{n}_zero_point"]).any() for n in "xw")
        and all(op[name].dtype in (INT8, INT16) for name in "xw")
        and (has_bias or not stored(op["bias"]).any())
    )


unusual_wide_sums_in_floats = tuple(
    replace(rule, pattern=rule.pattern.where(_lacks_an_operator, ""))
    for rule in (products_in_floats, *layers_in_floats)
)
"""For 16-bit codes with a zero point, and whatever else TOSA's operators cannot take."""


_SUMS = ir.operation([p.CONV_INTEGER, p.MATMUL_INTEGER], bias=_IS_WIDE).named("sums").shared()


@ir.rule(p.RESCALE(_SUMS))
def without_negative_bias(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """IREE reads 48-bit constants as unsigned. Each 2^shift more gives exactly one multiplier."""
    op, product, y = match.root, match.op("sums"), match.root.output
    bias, shift = stored(product["bias"]), stored(op["shift"]).ravel()
    if bias.min() >= 0:
        return None
    lifts = -(bias.clip(None, 0) >> shift)
    lifted = b.constant(bias + (lifts << shift))
    sums = b.emit(product.primitive, *product.inputs[:-1], lifted, **product.attributes)
    levels = b.emit(p.RESCALE, sums, *op.inputs[1:-1], b.constant(0, INT32), **op.attributes)
    excess = b.constant(lifts * stored(op["multiplier"]) - stored(op["y_zero_point"]), INT32)
    ends = np.iinfo(y.dtype)
    return b.cast(b.clamp(b.sub(levels, excess), ends.min, ends.max), y.dtype)


@ir.rule(p.MATMUL_INTEGER("x", w="w", bias=_IS_WIDE))
def _matmul(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Only a convolution adds a bias or takes int8 weights. TOSA's own product takes int16."""
    op, x, w = match.root, match["x"], match["w"]
    if _is_dense(op):
        x_zero, w_zero = (b.constant(stored(op[f"{name}_zero_point"]).flat[0]) for name in "xw")
        image = b.reshape(x, [1, 1, -1, x.size(-1)])
        filters = b.unsqueeze(b.transpose(w, [1, 0]), [1, 2])
        operands = image, x_zero, filters, w_zero, op["bias"]
        sums = b.emit(p.CONV_INTEGER, *operands, window=_COLUMN, group=1, channels_last=True)
        return b.reshape(sums, sizes(op.output))
    if x.dtype == w.dtype:
        return None
    x, w = (_centered(b, op[name], op[f"{name}_zero_point"]) for name in "xw")
    return b.emit(p.MATMUL_INTEGER, x, b.like(0, x), w, b.like(0, w), op["bias"])


def _centered(b: ir.Builder, codes: ir.Value, zero_point: ir.Value) -> ir.Value:
    if codes.dtype == INT16:
        return codes
    return b.cast(b.sub(b.cast(codes, INT32), b.cast(zero_point, INT32)), INT16)


@ir.rule(p.CONV_INTEGER("x", w="w", bias=_IS_WIDE, channels_last=True))
def _second_tap(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """IREE makes a depthwise convolution with one tap a product in 48 bits, and refuses that."""
    op, w, window = match.root, match["w"], match.root.attributes["window"]
    if op.attributes["group"] == 1 or sizes(w)[1:] != (1, 1, 1):
        return None
    idle = b.broadcast(b.reshape(op["w_zero_point"], [-1, 1, 1, 1]), sizes(w))
    wider = p.Window((1, 2), window.strides, (1, 1), (*window.pads[:3], window.pads[3] + 1))
    operands = op.operands | {"w": b.concat([w, idle], 2)}
    return b.emit(op.primitive, *operands.values(), **{**op.attributes, "window": wider})


@ir.rule(p.RESCALE(ir.operation([p.RESHAPE, p.SQUEEZE, p.CONCAT], _IS_WIDE).named("moved")))
def _rescale_first(b: ir.Builder, match: ir.Match) -> ir.Value:
    """The moves that legalizing puts after a product keep its channels on the last axis."""
    op, move = match.root, match.op("moved")

    def rescaled(sums: ir.Value, start: int = 0) -> ir.Value:
        channels = slice(start, start + sums.size(-1))
        flat = (stored(v).ravel() for v in op.inputs[1:])
        own = (b.constant(each[0] if each.size == 1 else each[channels]) for each in flat)
        return b.emit(p.RESCALE, sums, *own, **op.attributes)

    if move.primitive is not p.CONCAT:
        return b.reshape(rescaled(move["x"]), sizes(op.output))
    starts = np.cumsum([0, *(part.size(-1) for part in move.inputs)]).tolist()
    return b.concat(list(map(rescaled, move.inputs, starts)), -1)


@ir.rule(p.RESCALE(_IS_WIDE))
def _wait_for_the_sums(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Until its product is an instruction, a move may yet come between."""
    return None if match.uses.made_by(match.root["x"], INSTRUCTION) else match.root.output


wide_sums_into_rescales = _matmul, _second_tap, _rescale_first, _wait_for_the_sums
