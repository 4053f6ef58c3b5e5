"""The one form of a quantized layer: an integer product with a bias, and then `requantize`.

Whatever lies between a product and its `quantize` amounts to a gain and an offset for each channel.
The gain goes into the weights' scales, and the offset into the bias.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    Array,
    integer_range,
)
from quantir.runtime.ir.graph import Op, Origin, Value
from quantir.runtime.ir.patterns import NoMatchError
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.passes.qdq.moves import collapsed, moved, on_codes
from quantir.runtime.passes.qdq.products import Product
from quantir.runtime.passes.qdq.quantized import Quantized, quantized
from quantir.runtime.passes.qdq.requantizing import is_ordinary_scale, scale_of, stored
from quantir.runtime.passes.qdq.stored import GRID_ERROR, real_numbers

_LONGEST = 16  # a bias and a batch normalization take five operations
_BY_CHANNEL = p.ADD, p.SUB, p.MUL, p.DIV, p.MIN, p.MAX, p.NEG, p.CAST
_UNBOUNDED = np.array(-np.inf), np.array(np.inf)
_FINEST = 2.0**-29  # of an offset, which must fit int32 beside the sums
_LEAST_FACTOR = 2.0**-31  # below half of it a rescale gives 0, which sums of 48 bits are not


@dataclass(frozen=True)
class Sums:
    """The integer form of a float value, kept until a quantize or a bias turns up."""

    product: Product
    value: Value | None
    """None if they might overflow with the bias as it is, or have 48 bits."""
    origin: Origin | None
    bias: Value | None = None
    """Its codes, in the units of the sums."""
    real_bias: Value | None = None


@dataclass(frozen=True)
class Layer:
    """`sums * gain + offset` by channel, held within bounds, and then rearranged."""

    product: Product
    gain: Array
    offset: Array | None
    moves: tuple[Op, ...]
    nodes: tuple[Origin | None, ...]
    """Those that do its arithmetic."""
    bounds: tuple[Array, Array] = _UNBOUNDED

    @property
    def origin(self) -> Origin | None:
        return self.nodes[-1]


def reads_product(b: Rewriter, value: Value, known: Mapping[Value, Sums]) -> bool:
    """A quick look, before any stored operand is computed."""
    pending, room = [value], 4 * _LONGEST
    while pending and (room := room - 1):
        op = b.uses.producers.get(value := pending.pop())
        if value in known or (op and op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER)):
            return True
        if op and (op.primitive in _BY_CHANNEL or Trait.REARRANGES in op.primitive.traits):
            pending += op.inputs[: 1 + (op.primitive in _BY_CHANNEL)]
    return False


def find_layer(b: Rewriter, value: Value, known: Mapping[Value, Sums]) -> Layer | None:
    steps: list[tuple[Op, Array | None, int]] = []
    while value not in known and len(steps) < _LONGEST:
        if (op := b.uses.producers.get(value)) is None:
            return None
        if op.primitive in (p.CONV_INTEGER, p.MATMUL_INTEGER):
            return _followed(_of_integers(b, op), steps)
        if (step := _step(b, op)) is None:
            return None
        steps, value = [step, *steps], op.inputs[step[2]]
    if (sums := known.get(value)) is None:
        return None
    offset = _by_channel(b, sums.real_bias, sums.product) if sums.real_bias else None
    layer = Layer(sums.product, np.ones(()), offset, (), (sums.origin,))
    return _followed(layer, steps)


def _step(b: Rewriter, op: Op) -> tuple[Op, Array | None, int] | None:
    """The operation, the stored numbers that it combines with, and the place of the other."""
    is_real = op.output.dtype != INT32
    if op.primitive in (p.CAST, p.NEG) or Trait.REARRANGES in op.primitive.traits:
        return op, None, 0
    if op.primitive in (p.ADD, p.SUB) or (is_real and op.primitive in _BY_CHANNEL):
        for place in (0,) if op.primitive is p.DIV else (0, 1):
            numbers = real_numbers(op.inputs[1 - place], b.uses)
            if numbers is not None and op.inputs[place].shape == op.output.shape:
                return op, numbers, place
    return None


def _by_channel(b: Rewriter, bias: Value, product: Product) -> Array:
    if (numbers := real_numbers(bias, b.uses)) is None:
        raise NoMatchError("the bias is computed at run time")
    return _per_channel(numbers.reshape(numbers.shape + (1,) * product.spatial), _channels(product))


def _channels(product: Product) -> Array | None:
    """The number of each element's channel, in a shape that broadcasts against the sums."""
    count = product.w.codes.dim(0 if product.spatial else -1)
    return np.arange(count).reshape(-1, *[1] * product.spatial) if isinstance(count, int) else None


def _per_channel(x: Array, channels: Array | None) -> Array:
    if (x := collapsed(x)).size == 1:
        return x.ravel()
    if channels is not None and x.size and np.broadcast(x, channels).size == channels.size:
        x, channels = np.broadcast_arrays(x, channels)
        found = np.zeros(channels.max() + 1)
        found[channels] = x
        if np.array_equal(found[channels], x):
            return found
    raise NoMatchError("what is added or multiplied is not one number for each channel")


def _of_integers(b: Rewriter, op: Op) -> Layer:
    """ConvInteger and MatMulInteger have no scales: their factor counts as the weights'."""
    one, x = Value.of(np.ones((), FLOAT32)), quantized(op["x"], b.uses)
    stored(op["x_zero_point"], "the input's zero point")
    if op["x"].dtype.itemsize > 1 or op["w"].dtype.itemsize > 1:
        raise NoMatchError("its sums of 16-bit codes wrap at 32 bits")
    if (terms := op.terms) is None or op.attributes.get("channels_last") or not op["w"].shape:
        raise NoMatchError("the length of the sums is unknown")
    x_scale = x.scale if x and x.scale.shape == () and is_ordinary_scale(x.scale) else one
    w, codes = Quantized(op["w"], one, op["w_zero_point"]), (op["x"], op["x_zero_point"])
    product = Product(op.primitive, codes, w, {**op.attributes}, (x_scale, one), int(terms))
    offset = _by_channel(b, op["bias"], product) if "bias" in op.operands else None
    return Layer(product, 1 / scale_of(x_scale), offset, (), (op.origin,))


def _followed(layer: Layer, steps: list[tuple[Op, Array | None, int]]) -> Layer | None:
    channels = _channels(layer.product)
    for op, other, place in steps:
        if op.primitive is p.CAST:
            if op.output.dtype not in (FLOAT32, FLOAT64):
                return None
        elif Trait.REARRANGES in op.primitive.traits:
            layer = replace(layer, moves=(*layer.moves, op))
            channels = None if channels is None else moved(channels, op)
        else:
            operands = [] if other is None else [_per_channel(other, channels)]
            layer = _after(replace(layer, nodes=(*layer.nodes, op.origin)), op, operands, place)
    return layer


def _after(layer: Layer, op: Op, operands: list[Array], place: int) -> Layer:
    def apply(x: Array) -> Array:
        return np.asarray(op.primitive.compute(*operands[:place], x, *operands[place:]))

    first, second = map(apply, layer.bounds)
    low, high = np.minimum(first, second), np.maximum(first, second)  # NaN after a gain of 0
    layer = replace(layer, bounds=(np.fmax(low, -np.inf), np.fmin(high, np.inf)))
    if op.primitive in (p.MIN, p.MAX):
        return layer
    if op.primitive in (p.ADD, p.SUB):
        gain = -layer.gain if place and op.primitive is p.SUB else layer.gain
        return replace(
            layer, gain=gain, offset=apply(np.zeros(()) if layer.offset is None else layer.offset)
        )
    offset = None if layer.offset is None else apply(layer.offset)
    return replace(layer, gain=apply(layer.gain), offset=offset)


def integer_sums(
    b: Rewriter, layer: Layer, step: Value, tolerance: float
) -> tuple[Value, tuple[Value, Value]]:
    """The layer's sums before its moves, and the two scales that make them real.

    An offset that is no whole number of their units may move by `tolerance` times the `step`.
    """
    product, spatial = layer.product, layer.product.spatial
    x_scale, w_scale = map(scale_of, product.scales)
    if x_scale.size > 1:
        raise NoMatchError("the input has a scale for each row")
    gain, offset = layer.gain.ravel(), np.ravel(0 if layer.offset is None else layer.offset)
    product, w_scale = _revived(b, product, w_scale.ravel() * np.abs(gain), offset, step)
    bias = np.rint(offset / (x_scale.astype(FLOAT32).ravel() * w_scale))
    if not np.all(np.abs(bias) < 2**62) or not is_ordinary_scale(Value.of(w_scale)):
        raise NoMatchError("the bias does not fit int32 in the units of the sums")
    lost, real = (
        np.abs(each).reshape(-1, *[1] * spatial)
        for each in (offset - bias * x_scale.ravel() * w_scale, offset)
    )
    if ((lost > GRID_ERROR * real) & (lost >= tolerance * scale_of(step))).any():
        raise NoMatchError("the bias needs finer steps than the sums have")
    w_scales = b.constant(w_scale.reshape((-1, *[1] * spatial) if w_scale.size > 1 else ()))
    product, codes = replace(product, scales=(product.scales[0], w_scales)), None
    if (gain < 0).any():
        product = replace(product, w=_negated(b, product.w, gain < 0, spatial))
    if bias.any() or product.is_wide:
        channels = product.w.codes.dim(0 if spatial else -1)
        count = channels if isinstance(channels, int) else bias.size
        codes = _fitting(b, product, b.constant(np.broadcast_to(bias, count), INT64), step)
    origin, b.origin = b.origin, layer.origin
    sums, b.origin = product.sums(b, codes), origin
    return sums, product.scales


def _fitting(b: Rewriter, product: Product, bias: Value, step: Value) -> Value:
    """An int64 bias in the type of the product's sums."""
    if not product.may_overflow(bias):
        return bias if product.is_wide else b.constant(stored(bias), INT32)
    if product.is_wide:
        raise NoMatchError("the bias does not fit 48 bits in the units of the sums")
    return product.fitted_bias(b, bias, step)


def _revived(
    b: Rewriter, product: Product, w_scale: Array, offset: Array, step: Value
) -> tuple[Product, Array]:
    """A channel whose gain is nearly 0 gets a scale in which its bias fits, and coarser weights."""
    x_scale, finest = scale_of(product.scales[0]).ravel(), scale_of(step).min()
    if product.is_wide:
        least, reach, allowed = scale_of(step).max() * _LEAST_FACTOR / x_scale, 2**15, finest / 4
        is_dead = w_scale < least
    else:
        least = np.maximum(np.abs(offset), finest * _FINEST) * _FINEST / x_scale
        is_dead, reach, allowed = 8 * w_scale < least, 128, finest / 32
    if not is_dead.any():
        return product, w_scale.astype(FLOAT32)
    if (product.terms * reach * (x_scale * least * is_dead) > allowed).any():
        raise NoMatchError("the bias does not fit int32 in the units of the sums")
    codes, zero_point = stored(product.w.codes, "the weight"), stored(product.w.zero_point)
    ratios, zeros = (
        x.reshape(-1, *[1] * (product.spatial + 1)) if product.spatial else x
        for x in (np.where(is_dead, w_scale / least, 1), zero_point.astype(FLOAT32))
    )
    coarser = b.constant(np.rint((codes - zeros) * ratios) + zeros, codes.dtype)
    scale = np.where(is_dead, least, w_scale).astype(FLOAT32)
    return replace(product, w=replace(product.w, codes=coarser)), scale


def _negated(b: Rewriter, w: Quantized, channels: Array, spatial: int) -> Quantized:
    """Multipliers are positive. `~` negates any code, but moves a zero point of 0 to -1."""
    codes, zero_point = stored(w.codes, "the weight"), stored(w.zero_point)
    symmetric = codes.dtype == INT8 and codes.min(initial=0) > -128 and not zero_point.any()
    negate = np.negative if symmetric else np.invert
    along = channels.reshape(-1, *[1] * (spatial + 1)) if spatial else channels
    return replace(
        w,
        codes=b.constant(np.where(along, negate(codes), codes)),
        zero_point=b.constant(np.where(channels, negate(zero_point), zero_point)),
    )


def finished(b: Rewriter, layer: Layer, x: Value, scale: Array, zero_point: Array) -> Value:
    """The layer's codes, or its sums, within its bounds and rearranged."""
    ends = integer_range(x.dtype)
    for primitive, bound, end in zip((p.MAX, p.MIN), layer.bounds, ends, strict=True):
        along = bound.reshape((-1, *[1] * layer.product.spatial) if bound.size > 1 else ())
        limit = np.clip(np.rint(along / scale) + zero_point, *ends)
        x = x if (limit == end).all() else b.emit(primitive, x, b.constant(limit, x.dtype))
    for op in layer.moves:
        origin, b.origin = b.origin, op.origin
        x, b.origin = on_codes(b, op, x), origin
    return x
