"""The integer form of each operation between codes. The formulas are in docs/lowering.md."""

import math
from dataclasses import replace

import numpy as np

from quantir.lowering import functions, pairs, rows
from quantir.lowering.codes import MOST_STEPS
from quantir.lowering.interpolation import (
    BLEND_BITS,
    FINE_BITS,
    blend,
    filtered,
    fine_blend,
    nearest_coordinates,
)
from quantir.lowering.moves import LONGEST_FUNCTION
from quantir.lowering.overflows import largest_sums
from quantir.lowering.rescaler import (
    NEEDS_SIZES,
    TOO_FINE,
    Codes,
    Rescaler,
    is_near,
    operands_of,
    quantized,
    real,
)
from quantir.lowering.signs import converted, signed
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
    integer_range,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    NoMatchError,
    Rule,
    constant,
    operation,
)
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Rewrite, Rewriter
from quantir.runtime.ir.types import element_count, normalize_axes, static_shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.qdq.quantized import Quantized
from quantir.runtime.passes.qdq.requantizing import scale_of, stored
from quantir.runtime.primitives.fixed_point.rescaling import SHIFTS, multiplier_and_shift, rescale
from quantir.runtime.primitives.images.pooling import window_counts
from quantir.runtime.primitives.images.resizing import read_positions, read_taps

_ADD_HEADROOM, _WIDE_ADD_HEADROOM = 20, 15  # bits by which addends are lifted before a rescale
_POOL_HEADROOM = 7  # what a code leaves of int16
_SAME_SUMS = operation(Trait.REARRANGES, "x") | operation([p.MIN, p.MAX], "x", constant())


class FixedPoint(Rescaler):
    @property
    def rules(self) -> list[Rewrite]:
        a, b, x = map(real, "abx")
        return [
            Rule(p.REQUANTIZE("sums"), self.product),
            Rule(quantized(x), self.requantize),
            Rule(quantized(operation([p.ADD, p.SUB], a, b)), self.add),
            Rule(quantized(p.MUL(a, b)), self.multiply),
            Rule(quantized(p.REDUCE(x)), self.reduce),
            Rule(quantized(p.CUMULATE(x, constant(), product=False)), self.cumulate),
            Rule(quantized(p.AVERAGE_POOL(x, channels_last=False)), self.average_pool),
            rows.softmax.using(self),
            Rule(quantized(p.RESIZE(x)), self.resize),
            Rule(p.RESIZE("x"), self.resize_codes),
            functions.table.using(self),
            rows.gain_and_bias.using(self),
            functions.interpolated_table.using(self),
            pairs.divide.using(self),
            Rule(operation([p.MIN, p.MAX], "x", constant("bound")), _drop_idle_clamp),
        ]

    def product(self, b: Rewriter, match: Match) -> Value:
        op = match.root
        x_scale, w_scale, scale = (scale_of(op[f"{name}_scale"]) for name in "xwy")
        stored(op["y_zero_point"], "a zero point")
        unit = x_scale * w_scale
        product = b.uses.made_by(op["sums"], p.MATMUL_INTEGER)
        if product and (product["w"].constant is None or product["w"].rank > 2):
            unit = unit.astype(FLOAT32).astype(FLOAT64)  # as BATCH_MATMUL has it
        y = Codes(op.output, scale, op["y_zero_point"])
        if op["sums"].dtype == INT64 or y.is_wide:
            # The result is narrowed to 32 bits before it saturates, and the shift is at least 8.
            reach = largest_sums(b.uses.producers[op["sums"]])
            if reach is None or np.any(np.maximum(reach, 2**24) * unit / scale >= 2**31 - 2**17):
                raise NoMatchError(TOO_FINE)
        return self.rescale_layer(b, op["sums"], unit / scale, y, x_scale, w_scale)

    def requantize(self, b: Rewriter, match: Match) -> Value:
        return self.to_scale(b, Codes.of(b, match.op("y")), Codes.of(b, match.root, "y"))

    def add(self, b: Rewriter, match: Match) -> Value | None:
        if any(match.op(name)["x"].dtype == INT32 for name in "ab"):
            return self._add_to_sums(b, match)
        first, second, y = operands_of(b, match)
        if _is_lopsided(first) or _is_lopsided(second):
            return None
        is_wide = first.is_wide or second.is_wide or y.is_wide
        headroom = _WIDE_ADD_HEADROOM if is_wide else _ADD_HEADROOM
        unit = 2 * max(first.scale.max(), second.scale.max())
        addends = [self.rescale(b, x, x.scale / unit, left_shift=headroom) for x in (first, second)]
        total = b.emit(match.op("y").primitive, *addends)
        factor = unit / (2**headroom * y.scale)
        result = self.rescale_sums(b, total, factor, y, first.scale, second.scale)
        if is_wide:  # where the addends cancel, float32's last bits must be below a step too
            reach = sum(x.span * x.scale.max() for x in (first, second))
            is_precise = factor.max() <= 0.5 and reach <= 2**23 * y.scale.min()
        else:
            is_precise = factor.max() <= 2**-6 or _agrees_on_every_pair(
                b.uses, result, first, second, y
            )
        if not is_precise:
            raise NoMatchError(TOO_FINE)
        return result

    def _add_to_sums(self, b: Rewriter, match: Match) -> Value:
        """The other addend is brought to the units of a layer's sums, and joins them unrounded."""
        op, y = match.op("y"), Codes.of(b, match.root, "y")
        b.origin, addends, reaches = op.origin, [], []
        for source in map(b.uses.producers.__getitem__, op.inputs):
            scale, zero_point = (codes := Quantized.of(source, "x")).broadcastable(b)
            sums = _SAME_SUMS.trace(codes.codes, b.uses, LONGEST_FUNCTION)[0]
            product = b.uses.made_by(sums, p.CONV_INTEGER, p.MATMUL_INTEGER)
            reach = largest_sums(product) if product else None
            if reach is None or stored(zero_point).any():
                addends.append(Codes.of(b, source))
                reaches.append((65535 if addends[-1].is_wide else 255) * addends[-1].scale)
            else:
                addends.append(Codes(codes.codes, scale_of(scale), zero_point))
                reaches.append((reach if sums is codes.codes else reach.max()) * addends[-1].scale)
        unit = next(x.scale for x in addends if x.value.dtype == INT32)
        # A rescale shifts left before it multiplies, which takes one bit more.
        if (sum(reaches) / unit >= 2**30).any() or (unit > y.scale / 2).any():
            raise NoMatchError("the addends' scales are too far apart for one 32-bit sum")

        def lift(x: Codes) -> Value:
            if unit.size > 1 and (x.value.rank < unit.ndim or x.value.dim(-unit.ndim) == 1):
                x = replace(x, value=b.broadcast(x.value, unit.shape))
            return self.rescale(b, x, x.scale / unit)

        lifted = (x.value if x.scale is unit else lift(x) for x in addends)
        return self.rescale_sums(b, b.emit(op.primitive, *lifted), unit / y.scale, y, unit)

    def multiply(self, b: Rewriter, match: Match) -> Value | None:
        first, second, y = operands_of(b, match)
        if _is_lopsided(first) or _is_lopsided(second):
            return None
        if first.span * second.span >= 2**31:
            raise NoMatchError("a product of 16-bit codes with such zero points overflows int32")
        products = b.mul(*(self.rescale(b, x, np.ones(())) for x in (first, second)))
        factor = first.scale * second.scale / y.scale
        return self.rescale_sums(b, products, factor, y, first.scale, second.scale)

    def reduce(self, b: Rewriter, match: Match) -> Value | None:
        op, (x, y) = match.op("y"), operands_of(b, match)
        kind, axes = op.attributes["kind"], op.operands.get("axes")
        if kind not in (p.Reduction.MEAN, p.Reduction.SUM):
            return None
        listed = range(op["x"].rank) if axes is None else stored(axes, "an axis").tolist()
        return self._total(b, x, y, listed, kind is p.Reduction.MEAN, op.attributes["keepdims"])

    def _total(
        self, b: Builder, x: Codes, y: Codes, axes: range | list[int], mean: bool, keepdims: bool
    ) -> Value:
        reduced = normalize_axes(axes, x.value.rank)
        if not (count := element_count([x.value.dim(axis) for axis in reduced])):
            raise NoMatchError(NEEDS_SIZES)
        if count >= 2**23 or count * x.span > 2**31:
            raise NoMatchError("the sums might overflow int32")
        if x.scale.ndim and (x.value.rank - x.scale.ndim in reduced or not keepdims):
            raise NoMatchError("the input has a scale for each element along an axis")
        if y.is_wide and not x.is_wide and count <= 2**16:  # TFLite's has one width
            x = self._widened(b, x)
        multiplier, shift = multiplier_and_shift(x.scale / y.scale)
        if mean:  # TFLite divides the multiplier, once rounded, in integers
            more = np.minimum(count.bit_length() - 1, SHIFTS[-1] - shift)
            multiplier = np.asarray((multiplier.astype(INT64) << more) // count, INT32)
            shift = shift + more
        sums = b.reduce(b.cast(x.value, INT32), p.Reduction.SUM, reduced, keepdims=keepdims)
        zeros = b.constant(stored(x.zero_point).astype(INT32) * count)
        inputs = (x.scale, np.asarray(1 / count))[: 1 + mean]
        return self.rescale(b, Codes(sums, x.scale, zeros), (multiplier, shift), y, inputs=inputs)

    def cumulate(self, b: Rewriter, match: Match) -> Value:
        op, (x, y) = match.op("y"), operands_of(b, match)
        x.require_one_scale()
        if not (count := element_count([x.value.dim(stored(op["axis"]).item())])):
            raise NoMatchError(NEEDS_SIZES)
        if not (lift := 2**30 // (count * x.span)):
            raise NoMatchError("the sums might overflow int32")
        lifted = b.mul(rows.centered_codes(b, x), lift)
        sums = b.emit(p.CUMULATE, lifted, op["axis"], **op.attributes)
        return self.from_fixed_point(b, sums, x.scale / lift, y)

    def _widened(self, b: Builder, x: Codes) -> Codes:
        wide = Codes(x.value, x.scale / 2**_POOL_HEADROOM, b.constant(0, INT16))
        return replace(wide, value=self.rescale(b, x, x.scale / wide.scale, wide))

    def average_pool(self, b: Rewriter, match: Match) -> Value:
        op, (x, y) = match.op("y"), operands_of(b, match)
        window, count_pads = op.attributes["window"], op.attributes["count_pads"]
        if (shape := static_shape(x.value.shape and x.value.shape[1:])) is None:
            raise NoMatchError(NEEDS_SIZES)
        channels, sizes, taps = shape[0], shape[1:], math.prod(window.kernel)
        extents = window.extents(sizes)
        padded = any(e.before or e.after or e.overhang for e in extents)
        if window.kernel == sizes and not padded:
            return self._total(b, x, y, range(2, x.value.rank), True, True)
        x.require_one_scale()
        same = np.all(x.scale == y.scale)
        counts = window_counts(window, sizes, count_pads)
        if (counts == taps).all() and (padded or not same):
            # As a depthwise convolution, the sums are rounded just once.
            pads = (*(e.before for e in extents), *(e.after + e.overhang for e in extents))
            whole = p.Window(window.kernel, window.strides, window.dilations, pads)
            ones, share = b.constant(np.ones((channels, 1, *window.kernel), INT8)), 1 / taps
            bias = b.constant(np.zeros(channels, INT64)) if x.is_wide else None
            operands = x.value, x.zero_point, ones, b.like(0, ones), bias
            sums = b.emit(p.CONV_INTEGER, *operands, window=whole, group=channels)
            w_scale = np.asarray(np.float32(share), FLOAT64)
            return self.rescale_layer(b, sums, x.scale * w_scale / y.scale, y, x.scale, w_scale)
        if count_pads and padded:
            pads = (0, 0, *(e.before for e in extents), 0, 0, *(e.after for e in extents))
            codes = b.emit(p.PAD, x.value, b.sizes(pads), x.zero_point, mode=p.PadMode.CONSTANT)
            overhangs = (*[0] * window.rank, *(e.overhang for e in extents))
            x, sizes = replace(x, value=codes), tuple(map(codes.size, range(2, codes.rank)))
            window = p.Window(window.kernel, window.strides, window.dilations, overhangs)
        rounding = (counts // 2 / counts.clip(1)).max()
        misses_zero = not counts.all() and stored(x.zero_point).any()
        if x.is_wide and (misses_zero or math.prod(window.within(sizes).kernel) > 2**15):
            raise NoMatchError("a window sees only padding, or its sum might overflow int32")
        if not x.is_wide and (misses_zero or not is_near(rounding, x, y)):
            x = self._widened(b, x)
        means = replace(x, value=b.emit(p.INTEGER_AVERAGE_POOL, x.value, window=window))
        return self.rescale_rounded(b, means, y, rounding)

    def resize(self, b: Rewriter, match: Match) -> Value:
        x, y = operands_of(b, match)
        x.require_one_scale()
        return self._interpolated(b, match.op("y"), x, y)

    def resize_codes(self, b: Rewriter, match: Match) -> Value | None:
        """ONNX Runtime's quantizer resizes the codes themselves, and truncates."""
        if (dtype := match["x"].dtype) not in EIGHT_BIT:
            return None
        x = Codes(signed(b, match["x"]), np.ones(()), b.constant(0, INT8))
        y = self._interpolated(b, match.root, x, x)
        return y if dtype == INT8 else converted(b, y, dtype)

    def _interpolated(self, b: Builder, op: Op, x: Codes, y: Codes) -> Value:
        how, positions = op.attributes["how"], read_positions(op)
        if positions is None:
            raise NoMatchError(NEEDS_SIZES)
        if not positions:
            return self.to_scale(b, x, y)
        if how.mode != "linear" or how.antialias or len(positions) > 2:
            return self._filtered(b, read_taps(op), x, y)
        if x.is_wide or y.is_wide:
            sums = fine_blend(b, x.value, list(positions.items()))
            sums = b.sub(sums, int(stored(x.zero_point)) << FINE_BITS)
            if np.any(x.span * x.scale > 2**22 * y.scale):  # float32's own blend is no finer
                raise NoMatchError(TOO_FINE)
            return self.from_fixed_point(b, sums, x.scale / 2**FINE_BITS, y)
        coordinates, error = nearest_coordinates(x.value, positions)
        rounds_once = x is not y and np.all(x.scale == y.scale)
        if is_near(error + 0.5 * (not rounds_once), x, y):
            codes = b.emit(
                p.INTEGER_RESIZE, x.value, axes=tuple(positions),
                sizes=tuple(map(len, positions.values())), coordinates=coordinates,
            )  # fmt: skip
            return self.to_scale(b, replace(x, value=codes), y)
        sums = blend(b, x.value, list(positions.items()), BLEND_BITS)
        sums = b.sub(sums, int(stored(x.zero_point)) << BLEND_BITS)
        error = 255 * 2.0**BLEND_BITS * len(positions) / (2 << BLEND_BITS // len(positions))
        fine = Codes(sums, x.scale / 2**BLEND_BITS, b.like(0, sums))
        return self.rescale_rounded(b, fine, y, error)

    def _filtered(
        self, b: Builder, taps: list[tuple[int, Array, Array]], x: Codes, y: Codes
    ) -> Value:
        bits = 30 - 8 * x.value.dtype.itemsize
        unit, terms = x.scale * 2.0 ** (len(taps) - bits), sum(len(each[1]) for each in taps)
        gain = max(np.abs(weights).sum(0).max() for *_, weights in taps)
        # Each term is up to two units off, and float32's own sums are no finer than 22 bits.
        if gain > 2 or np.any(np.maximum(2 * terms * unit, x.span * x.scale / 2**21) > y.scale):
            raise NoMatchError(TOO_FINE)
        lifted = b.mul(rows.centered_codes(b, x), 1 << bits)
        return self.from_fixed_point(b, filtered(b, lifted, taps), unit, y)


def _is_lopsided(x: Codes) -> bool:
    """No 16-bit operator takes stored codes with a zero point, so they are a gain or a bias."""
    return x.is_wide and x.value.constant is not None and bool(stored(x.zero_point).any())


def _agrees_on_every_pair(uses: Uses, result: Value, *codes: Codes) -> bool:
    """Where two addends nearly cancel, their last bits decide, in float32 as in fixed point."""

    def rescaled(value: Value, x: Array) -> Array:
        op = uses.producers[value]
        return rescale(x, *map(stored, op.inputs[1:]), **op.attributes)

    (*addends, y), op = codes, uses.producers[uses.producers[result]["x"]]
    every = np.arange(-128, 128).reshape(-1, *[1] * result.rank)
    both = every, every[:, None]
    ours = rescaled(result, op.primitive.compute(*map(rescaled, op.inputs, both)))
    reals = ((q - stored(x.zero_point)) * x.scale for q, x in zip(both, addends, strict=True))
    steps = op.primitive.compute(*(each.astype(FLOAT32) for each in reals)) / y.scale
    theirs = (np.rint(steps) + stored(y.zero_point)).clip(-128, 127)
    return bool(np.abs(ours - theirs).max() <= MOST_STEPS)


def _drop_idle_clamp(b: Rewriter, match: Match) -> Value | None:
    x, bound = match["x"], match["bound"]
    if x.dtype not in (INT8, INT16) or bound.shape != ():
        return None
    return x if bound.scalar() == integer_range(x.dtype)[match.root.primitive is p.MIN] else None
