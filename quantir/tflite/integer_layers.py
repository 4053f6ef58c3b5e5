"""The operators on codes. Each is a group of the lowered graph, and computes the same codes.

TFLite derives its multipliers from the tensors' scales, so a rule checks that those give the
multipliers that the graph has.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import products_in_floats, require, sizes, stored
from quantir.tflite.functions import builtin
from quantir.tflite.instructions import (
    FLOAT32,
    INT8,
    INT16,
    INT32,
    Array,
    DType,
    Quantization,
    as_int16,
    emit,
    from_int16,
    indices,
    per_tensor,
    single,
    typed,
)
from quantir.tflite.softmax import softmax
from quantir.tflite.windows import (
    COLUMN,
    Plane,
    average_pool,
    convolution,
    layer_quantization,
    narrow_range,
)

_ADD_HEADROOM, _WIDE_ADD_HEADROOM = 20, 15
_LONGEST_SHIFT = 46  # of a 16-bit multiplier. Beyond it TFLite takes the factor for 0
_INT16_ROOM = 2**15 - 256  # LiteRT narrows a sum or a product to int16 before it saturates
_LARGEST_FACTOR = 255.5  # from which any sum but 0 saturates. XNNPACK takes none from 256 on
UNRESCALED = "TFLite's integer products give codes, not sums: quantize the result too"
_TOO_FINE = "its output's scale is so fine that LiteRT would wrap the codes or refuse the file"


def _rescaled(
    sums: ir.Pattern | str, zero_point: float | None = 0, clamped: bool = False
) -> ir.Pattern:
    inner = sums.named("sums").shared() if isinstance(sums, ir.Pattern) else sums
    if clamped:
        inner = p.MIN(p.MAX(inner, ir.constant()), ir.constant()) | inner
    return p.RESCALE(inner, *[ir.constant()] * 4, left_shift=0).where(
        lambda m: (
            m.root.attributes["scales"]
            and m.root.output.dtype in (INT8, INT16)
            and zero_point in (None, m.root["x_zero_point"].scalar())
        ),
        "it does not say which scales its multiplier comes from",
    )


def _scales(op: ir.Op) -> tuple[list[Array], Quantization]:
    """The scales of a rescale's inputs, and its result's quantization."""
    scales = op.attributes["scales"]
    inputs = [scale.astype(np.float64) for scale in scales.inputs]
    return inputs, per_tensor(scales.output, op["y_zero_point"])


def _check_factor(op: ir.Op, factor: Array | float) -> None:
    step = 0.5 ** stored(op["shift"]).astype(np.float64)
    multiplier = stored(op["multiplier"])
    factors = np.broadcast_to(np.ravel(factor), max(np.size(factor), multiplier.size))
    precision = 2**-14 if multiplier.dtype == INT16 else 2**-22
    error = np.abs((multiplier * step).ravel() - factors)
    require(
        (error <= factors * precision + 2**-31).all(), "its multiplier is not that of its scales"
    )


def _require_codes(match: ir.Match, weights: Sequence[DType]) -> None:
    """A layer with 16-bit codes on either side has a multiplier of 16 bits."""
    op, is_wide = match.op("sums"), match.root["multiplier"].dtype == INT16
    eight_bit = op["x"].dtype == op["w"].dtype == match.root.output.dtype == INT8
    wide = is_wide and op["x"].dtype in (INT8, INT16) and op["w"].dtype in weights
    require(eight_bit or wide, "TFLite's products are of 8-bit codes, or of 16-bit ones by those")


def _layer(match: ir.Match, axis: int) -> tuple[Array, Array, Quantization, Array, Quantization]:
    """Weights, bias and the three quantizations. The filters are along `axis` of the weights."""
    op, ((x_scale, w_scale), y) = match.op("sums"), _scales(match.root)
    _require_codes(match, [INT8])
    codes, zero_point = stored(op["w"], "the weight"), stored(op["w_zero_point"])
    codes = codes[:, None] if codes.ndim == 1 else codes
    filters = codes.shape[axis]
    bias = stored(op["bias"], "the bias") if "bias" in op.operands else np.zeros((), INT32)
    for array in (zero_point, bias, w_scale):
        by_filter = array.size == 1 or array.shape[-1] == array.size == filters
        require(by_filter, "its parameters vary by more than the output channel")
    weights = np.moveaxis(codes, axis, 0)
    if zero_point.any():
        centered = weights.astype(INT16) - zero_point.reshape(-1, *[1] * (weights.ndim - 1))
        require(
            np.array_equal(weights := centered.astype(INT8), centered),
            "TFLite's weights have no zero point: quantize them symmetrically",
        )
    x = per_tensor(x_scale, op["x_zero_point"])
    _check_factor(match.root, x.scales[0] * w_scale / y.scales[0])
    scales = w_scale.ravel()[: None if np.ptp(w_scale) else 1].astype(FLOAT32)
    return weights, np.broadcast_to(bias.ravel(), filters), x, scales, y


def _in_steps(
    b: ir.Builder, match: ir.Match, x: Quantization, scales: Array, y: Quantization,
    product: Callable[[Array], ir.Value],
) -> ir.Value:  # fmt: skip
    """`product` with these scales for its weights, unless they would make a runtime overflow.

    Then it gives the sums themselves, saturated, and a depthwise convolution amplifies those.
    """
    one, shape = y.scales[0] / x.scales[0], sizes(match["sums"])
    if match.root["x"] is match["sums"] and scales.max() < _LARGEST_FACTOR * one:
        return b.reshape(product(scales), shape)
    first = np.minimum(scales, np.float32(one * (1 - 2**-12)))  # with no shift to the left
    second = np.where(scales > first, scales.clip(0, _LARGEST_FACTOR * one), one).astype(FLOAT32)
    plane = Plane(b.reshape(product(first), [1, 1, -1, shape[-1]]), COLUMN)
    codes = Quantization(x.scales, y.zero_point), second, y
    ones = np.ones((shape[-1], 1), INT8)
    return b.reshape(convolution(b, plane, ones, np.zeros((), INT32), codes), shape)


@ir.rule(_rescaled(p.CONV_INTEGER("x", channels_last=True), clamped=True))
def _convolution(b: ir.Builder, match: ir.Match) -> ir.Value:
    weights, bias, x, scales, y = _layer(match, 0)
    plane = Plane(match["x"], match.op("sums").attributes["window"])
    if match.root["multiplier"].dtype == INT16:
        return _wide_convolution(b, match, plane, weights, bias, (x, scales, y))
    return _in_steps(
        b, match, x, scales, y, lambda each: convolution(b, plane, weights, bias, (x, each, y))
    )


def _wide_convolution(
    b: ir.Builder, match: ir.Match, plane: Plane, weights: Array, bias: Array,
    codes: tuple[Quantization, Array, Quantization],
) -> ir.Value:  # fmt: skip
    """An int64 bias makes TFLite take wide sums and the short multiplier."""
    gain, (x, scales, y) = 1, codes
    if plane.image.dtype == INT8 and stored(match.root["shift"]).max() < _LONGEST_SHIFT:
        gain = 2  # which changes no bit. Vela crashes if the scale stays as it is
    image, x = as_int16(b, plane.image, x, gain)
    stated, bias = (x, scales, Quantization(y.scales)), bias.astype(np.int64) * gain
    result = convolution(b, Plane(image, plane.window), weights, bias, stated)
    return b.reshape(from_int16(b, result, match.root.output.dtype, y), sizes(match["sums"]))


@ir.rule(_rescaled(p.MATMUL_INTEGER("x", w="w"), clamped=True))
def _product(b: ir.Builder, match: ir.Match) -> ir.Value:
    if match["w"].constant is None or match["w"].rank > 2 or match["w"].dtype == INT16:
        return _batch_product(b, match)
    weights, bias, x, scales, y = _layer(match, 1)
    (filters, depth), rows = weights.shape, math.prod(sizes(match["x"])[:-1])
    if match.root["multiplier"].dtype == INT16:  # builds differ in FULLY_CONNECTED's multiplier
        plane = Plane(b.reshape(match["x"], [1, 1, rows, depth]), COLUMN)
        return _wide_convolution(b, match, plane, weights, bias, (x, scales, y))

    def dense(scales: Array) -> ir.Value:
        # With one scale, some builds round x_scale * w_scale to float32, but not in CONV_2D.
        unit = float(np.float32(x.scales[0]) * scales[0])
        if len(scales) == 1 and not _same_codes(match.root, unit / y.scales[0]):
            plane = Plane(b.reshape(match["x"], [1, 1, rows, depth]), COLUMN)
            return convolution(b, plane, weights, bias, (x, scales, y))
        matrix, codes = narrow_range(b, b.reshape(match["x"], [rows, depth]), weights)
        operands = matrix, b.constant(codes), b.constant(bias)
        stated = layer_quantization(x, scales, y)
        return emit(b, "FULLY_CONNECTED", operands, typed(INT8, (rows, filters)), stated)

    return _in_steps(b, match, x, scales, y, dense)


def _same_codes(op: ir.Op, factor: float) -> bool:
    """Whether a rescale by `factor` gives them. It does if it does around each step to the next."""
    fraction, exponent = math.frexp(factor)
    carry, multiplier = divmod(math.floor(fraction * 2**31 + 0.5), 2**31)
    other = np.array([multiplier or 2**30, min(31 - exponent - carry, 62)], INT32)
    *ours, zero_point = (stored(value).flat[0] for value in op.inputs[2:])
    if op["multiplier"].dtype == INT16:
        return ours == [min((int(other[0]) + 2**15) >> 16, 2**15 - 1), other[1] - 16]
    if ours == other.tolist():
        return True
    levels = 256**op.output.dtype.itemsize
    steps = np.arange(0.5 - levels, levels)[:, None] / max(factor, 2**-32) + np.arange(-3, 4)
    sums = steps[np.abs(steps) < 2**31].astype(INT32)
    first, second = (
        p.RESCALE.compute(sums, np.int32(0), *each, zero_point, **op.attributes)
        for each in (ours, other)
    )
    return np.array_equal(first, second)


def _batch_product(b: ir.Builder, match: ir.Match) -> ir.Value:
    op, (scales, y) = match.op("sums"), _scales(match.root)
    _require_codes(match, [INT8, INT16])
    unbiased = "bias" not in op.operands or not stored(op["bias"], "the bias").any()
    require(unbiased, "TFLite adds a bias only to a product with stored 8-bit weights")
    x, w = (per_tensor(s, op[f"{name}_zero_point"]) for name, s in zip("xw", scales, strict=True))
    _check_factor(match.root, factor := x.scales[0] * w.scales[0] / y.scales[0])
    if not _same_codes(match.root, factor):  # `lower` rounds the scales' product, as some builds do
        unit = float(np.float32(x.scales[0] * w.scales[0]))
        x, w = Quantization((unit,), x.zero_point), Quantization((1.0,), w.zero_point)
    if match.root["multiplier"].dtype == INT16:
        (left, x), (right, w) = as_int16(b, op["x"], x), as_int16(b, op["w"], w)
        wide = ir.Value(typed(INT16, sizes(op.output)))
        result = batch_matmul(b, left, right, wide, (x, w, Quantization(y.scales)))
        return from_int16(b, result, match.root.output.dtype, y)

    def product(scales: Array) -> ir.Value:
        stated = x, Quantization(tuple(scales.tolist()), w.zero_point), y
        return batch_matmul(b, op["x"], op["w"], match.root.output, stated)

    return _in_steps(b, match, x, np.array(w.scales, FLOAT32), y, product)


def batch_matmul(
    b: ir.Builder, x: ir.Value, w: ir.Value, y: ir.Value, stated: Sequence[Quantization] = ()
) -> ir.Value:
    x, w = b.unsqueeze(x, [0] * (x.rank == 1)), b.unsqueeze(w, [1] * (w.rank == 1))
    shape = *np.broadcast_shapes(sizes(x)[:-2], sizes(w)[:-2]), x.size(-2), w.size(-1)
    return b.reshape(emit(b, "BATCH_MATMUL", [x, w], typed(y.dtype, shape), stated), sizes(y))


def _widened(name: str, left_shift: int) -> ir.Pattern:
    codes = ir.Pattern(test=lambda value: value.dtype in (INT8, INT16))
    return p.RESCALE(codes, *[ir.constant()] * 3, 0, left_shift=left_shift).named(name)


def _pair(match: ir.Match) -> tuple[list[ir.Op], list[Quantization]]:
    """The operands' rescales in the order as written, and the quantization of all three."""
    rescales = [match.uses.producers[value] for value in match.op("sums").inputs]
    scales, y = _scales(match.root)
    pairs = zip(scales, rescales, strict=True)
    return rescales, [*(per_tensor(scale, op["x_zero_point"]) for scale, op in pairs), y]


def _reach(codes: Quantization) -> float:
    return codes.scales[0] * max(codes.zero_point + 128, 127 - codes.zero_point)


def _is_wide(match: ir.Match) -> bool:
    return INT16 in (match.root.output.dtype, *(match.op(name)["x"].dtype for name in "ab"))


def _of_a_pair(
    b: ir.Builder, match: ir.Match, reach: float, version: int = 1, **wide_options: bool
) -> ir.Value:
    """Its operands and its result have one width in TFLite. `reach` bounds the real result."""
    (rescales, stated), y = _pair(match), match.root.output
    operator, operands = match.op("sums").primitive.name.upper(), [op["x"] for op in rescales]
    if not _is_wide(match):
        require(reach < _INT16_ROOM * stated[-1].scales[0], _TOO_FINE)
        return emit(b, operator, operands, y.type, stated, version)
    wide, meanings = zip(*(as_int16(b, x, stated[n]) for n, x in enumerate(operands)), strict=True)
    result = emit(
        b, operator, wide, typed(INT16, sizes(y)), [*meanings, Quantization(stated[-1].scales)],
        version, **wide_options,
    )  # fmt: skip
    return from_int16(b, result, y.dtype, stated[-1])


def _addends(headroom: int) -> ir.Pattern:
    return ir.operation([p.ADD, p.SUB], _widened("a", headroom), _widened("b", headroom))


@ir.rule(_rescaled(_addends(_ADD_HEADROOM) | _addends(_WIDE_ADD_HEADROOM)))
def _add(b: ir.Builder, match: ir.Match) -> ir.Value:
    rescales, stated = _pair(match)
    *scales, y_scale = (each.scales[0] for each in stated)
    unit = 2 * max(scales)
    headroom = _WIDE_ADD_HEADROOM if _is_wide(match) else _ADD_HEADROOM
    require(rescales[0].attributes["left_shift"] == headroom, "TFLite lifts its addends otherwise")
    factor = unit / 2**headroom / y_scale
    for op, each in zip([*rescales, match.root], [*np.divide(scales, unit), factor], strict=True):
        _check_factor(op, each)
    return _of_a_pair(b, match, sum(map(_reach, stated[:2])), PotScaleInt16=False)


@ir.rule(_rescaled(p.MUL(_widened("a", 0), _widened("b", 0))))
def _multiply(b: ir.Builder, match: ir.Match) -> ir.Value:
    rescales, stated = _pair(match)
    first, second, y_scale = (each.scales[0] for each in stated)
    factor = first * second / y_scale
    for op, each in zip([*rescales, match.root], [1, 1, factor], strict=True):
        _check_factor(op, each)
    return _of_a_pair(b, match, math.prod(map(_reach, stated[:2])), 3 if factor >= 1 else 1)


@ir.rule(_rescaled(p.REDUCE(p.CAST("x"), ir.constant("axes"), kind=p.Reduction.SUM), None))
def _reduce(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    x, axes, ((scale, *share), y) = match["x"], stored(match["axes"]), _scales(match.root)
    count = math.prod(map(x.size, axes.tolist()))
    zero_point, rest = divmod(single(stored(match.root["x_zero_point"]), "zero point"), count)
    if x.dtype not in (INT8, INT16) or rest:
        return None
    source = per_tensor(scale, b.like(zero_point, x))
    _check_factor(match.root, source.scales[0] / y.scales[0] / (count if share else 1))
    result, keepdims = match.root.output, match.op("sums").attributes["keepdims"]
    shape = sizes(result)
    if x.rank > 2 and sorted(axes % x.rank) == list(range(x.rank - len(axes), x.rank)):
        x = b.reshape(x, [-1, count])  # NPUs reduce the last axis only of a matrix
        axes, shape, keepdims = np.array([1]), (x.size(0), 1), True
    if is_wide := INT16 in (x.dtype, result.dtype):
        x, source = as_int16(b, x, source)
    reduced = emit(
        b, "MEAN" if share else "SUM", [x, indices(axes)], typed(x.dtype, shape),
        [source, None, Quantization(y.scales) if is_wide else y], KeepDims=keepdims,
    )  # fmt: skip
    return b.reshape(from_int16(b, reduced, result.dtype, y) if is_wide else reduced, sizes(result))


@ir.rule(_rescaled("x", None))
def _requantize(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    if match["x"].dtype not in (INT8, INT16):
        return None
    op, ((scale,), y) = match.root, _scales(match.root)
    x = per_tensor(scale, op["x_zero_point"])
    _check_factor(op, x.scales[0] / y.scales[0])
    if op["x"].dtype == op.output.dtype == INT16:
        require(not (x.zero_point or y.zero_point), "TFLite's 16-bit codes have no zero point")
    return emit(b, "QUANTIZE", [op["x"]], op.output.type, [x, y], 1 + (op.output.dtype == INT16))


@ir.rule(_rescaled("x", None))
def _requantize_sums(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """What no int8 operator takes is computed in int32. Only products cannot be."""
    op, x = match.root, match["x"]
    if x.dtype != INT32 or products_in_floats.pattern.match(op, match.uses):
        return None
    require(op["multiplier"].dtype == INT32, "only TFLite's products have a short multiplier")
    y, (multiplier, shift) = _scales(op)[1], (single(stored(v), "scale") for v in op.inputs[2:4])
    fits = 32 <= shift <= 61 - 8 * op.output.dtype.itemsize
    if multiplier == 2**30 and fits and op["x_zero_point"].scalar() == 0:
        return _shifted(b, x, 2 ** (shift - 30), y.zero_point, op.output.dtype)
    scale = float(np.float32(math.ldexp(multiplier, -shift) * y.scales[0]))
    require(_same_codes(op, scale / y.scales[0]), "no float32 scale gives its multiplier")
    sums = x if op["x_zero_point"].scalar() == 0 else b.sub(x, op["x_zero_point"])
    return emit(b, "QUANTIZE", [sums], op.output.type, [Quantization((scale,)), y])


def _shifted(b: ir.Builder, x: ir.Value, step: int, zero_point: int, dtype: DType) -> ir.Value:
    """Double rounding by a power of two, in plain arithmetic: Vela fails at QUANTIZE of int32."""
    ends = np.iinfo(dtype)
    x = b.clamp(x, (ends.min - zero_point) * step, (ends.max - zero_point) * step)
    sign = b.clamp(x, -1, 1)
    levels = b.div(b.add(b.add(x, b.mul(sign, step // 2)), b.clamp(sign, 0)), step)
    return b.cast(b.add(levels, zero_point or None), dtype)


@ir.rule(p.RESCALE("x", *[ir.scalar()] * 4))
def widen(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """An operand of such a sum or product."""
    op = match.root
    if op["x"].dtype not in (INT8, INT16) or op.output.dtype != INT32:
        return None
    low = np.iinfo(op["x"].dtype).min
    codes = np.arange(low, -low, dtype=op["x"].dtype)
    entries = op.primitive.compute(codes, *map(stored, op.inputs[1:]), **op.attributes)
    if (np.diff(entries) == 1).all():
        return b.add(b.cast(op["x"], INT32), int(entries[-low]))
    if op["x"].dtype == INT16:
        return None
    return b.gather(b.constant(entries), b.add(b.cast(op["x"], INT32), 128), 0)


_SIGN_CHANGE = (p.RESCALE("x", 0, 2**30, 30, 128) | p.RESCALE("x", 128, 2**30, 30, 0)).where(
    lambda m: (
        {m["x"].dtype.name, m.root.output.dtype.name} == {"int8", "uint8"}
        and not m.root.attributes["left_shift"]
    ),
    "it does more than change the codes' type",
)


@ir.rule(_SIGN_CHANGE)
def change_sign(b: ir.Builder, match: ir.Match) -> ir.Value:
    return emit(b, "QUANTIZE", [match["x"]], match.root.output.type)


@ir.rule(p.QUANTIZE_AWAY("x", "scale", "zero point"))
def _quantize(b: ir.Builder, match: ir.Match) -> ir.Value:
    y = per_tensor(stored(match["scale"], "a scale"), match["zero point"])
    require(y.scales[0] > 0, "TFLite's scales are positive")
    reach = (
        256**match.root.output.dtype.itemsize * y.scales[0]
    )  # QUANTIZE converts to int32 before it saturates
    x = b.clamp(match["x"], -reach, reach)
    return emit(b, "QUANTIZE", [x], match.root.output.type, [None, y])


@ir.rule(p.DEQUANTIZE("x", "scale", "zero point"))
def _dequantize(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    is_plain = match["x"].dtype == INT16 and match["zero point"].scalar() == 0
    if not (match["x"].dtype == INT8 or is_plain) or match["x"].constant is not None:
        return None
    x = per_tensor(stored(match["scale"], "a scale"), match["zero point"])
    require(x.scales[0] > 0, "TFLite's scales are positive")
    return emit(b, "DEQUANTIZE", [match["x"]], match.root.output.type, [x, None])


@ir.rule(p.INTEGER_RESIZE("x"))
def _resize(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    attributes = match.root.attributes
    return bilinear(b, match.root, attributes["axes"], attributes["coordinates"])


def bilinear(b: ir.Builder, op: ir.Op, axes: Sequence[int], coordinates: str) -> ir.Value | None:
    """Any two neighbouring axes can be seen as the rows and columns of an image."""
    first = min(axis % op.output.rank for axis in axes)
    if max(axis % op.output.rank for axis in axes) > first + 1:
        return None
    old, new = (
        (math.prod(shape[:first]), *(*shape, 1)[first : first + 2], math.prod(shape[first + 2 :]))
        for shape in (sizes(op["x"]), sizes(op.output))
    )
    y = emit(
        b, "RESIZE_BILINEAR", [b.reshape(op["x"], old), indices(new[1:3])],
        typed(op.output.dtype, new), version=3 if coordinates == "half_pixel" else 1,
        AlignCorners=coordinates == "align_corners", HalfPixelCenters=coordinates == "half_pixel",
    )  # fmt: skip
    return b.reshape(y, sizes(op.output))


@ir.rule(ir.operation([p.CONV_INTEGER, p.MATMUL_INTEGER]))
def _sums(b: ir.Builder, match: ir.Match) -> ir.Value:
    raise ir.NoMatchError(UNRESCALED)


RULES = (
    *(_convolution, _product, _add, _multiply, _reduce, _requantize, _requantize_sums, change_sign),
    *(_quantize, _dequantize, softmax, builtin, _resize, average_pool, _sums),
)
