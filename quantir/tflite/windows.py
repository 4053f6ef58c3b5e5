"""Convolutions and pools, of codes and of floats. TFLite has them in two dimensions only."""

from dataclasses import dataclass, replace

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import padded, require, sizes, stored
from quantir.tflite.instructions import FLOAT32, INT8, INT16, Array, Ints, Quantization, emit, typed

_SAME, _VALID = 0, 1
COLUMN = p.Window((1, 1), (1, 1), (1, 1), (0,) * 4)


@dataclass(frozen=True)
class Plane:
    """A window over an image of exactly two spatial axes."""

    image: ir.Value
    window: p.Window

    def __post_init__(self) -> None:
        require(self.window.rank == 2, "TFLite's convolutions and pools have one or two dimensions")

    @property
    def padding(self) -> int | None:
        """Which of TFLite's two kinds it is, if either."""
        lengths = sizes(self.image)[1:3]
        ours = self.window.extents(lengths)
        for kind, auto_pad in ((_VALID, p.AutoPad.NOTSET), (_SAME, p.AutoPad.SAME_UPPER)):
            window = replace(self.window, pads=(0,) * 4, auto_pad=auto_pad, ceil_mode=False)
            if kind == _VALID and any(window.span(a) > n for a, n in enumerate(lengths)):
                continue
            pairs = zip(ours, window.extents(lengths), strict=True)
            if all((a.before, a.outputs) == (b.before, b.outputs) for a, b in pairs):
                return kind
        return None

    def padded(self, b: ir.Builder, fill: float, kinds: Ints = (_SAME, _VALID)) -> "Plane":
        """With its padding in the image, unless that is of one of these kinds."""
        return self if self.padding in kinds else Plane(*padded(b, self.image, self.window, fill))

    def result(self, channels: int) -> ir.TensorType:
        outputs = (each.outputs for each in self.window.extents(sizes(self.image)[1:3]))
        return typed(self.image.dtype, (self.image.size(0), *outputs, channels))

    def options(self) -> dict[str, int | None]:
        height, width = self.window.strides
        return {"Padding": self.padding, "StrideH": height, "StrideW": width}


def convolution(
    b: ir.Builder,
    plane: Plane,
    weights: Array,
    bias: Array,
    codes: tuple[Quantization, Array, Quantization] | None = None,
) -> ir.Value:
    """`codes` are the input's quantization, each filter's scale and the result's quantization."""
    filters, channels = len(weights), plane.image.size(-1)
    weights = weights.reshape(filters, *plane.window.kernel, -1)
    fill = codes[0].zero_point if codes else 0
    depthwise = weights.shape[-1] == 1 < channels
    if codes and depthwise and weights.min() == -128:
        plane, weights = _with_columns_twice(b, plane.padded(b, fill, (_VALID,)), weights)
    image, weights = narrow_range(b, plane.image, weights)
    plane = replace(plane, image=image).padded(b, fill)
    dilations = plane.window.dilations
    options = {"DilationHFactor": dilations[0], "DilationWFactor": dilations[1]}
    operator, axis, version = "CONV_2D", 0, 6 if weights.shape[-1] < image.size(-1) else 1
    if depthwise:
        operator, axis, weights = "DEPTHWISE_CONV_2D", 3, weights.swapaxes(0, 3)
        options["DepthMultiplier"], version = filters // channels, 1 + (dilations != (1, 1))
    operands = plane.image, b.constant(weights), b.constant(np.broadcast_to(bias, filters))
    stated, result = layer_quantization(*codes, axis) if codes else (), plane.result(filters)
    return emit(b, operator, operands, result, stated, version, **plane.options(), **options)


def narrow_range(b: ir.Builder, x: ir.Value, weights: Array) -> tuple[ir.Value, Array]:
    """TFLite's weights stop at -127. So -128 is -127 on an input, and -1 on a copy of that."""
    if weights.dtype != INT8 or weights.min() > -128:
        return x, weights
    places = np.nonzero(weights == -128)[-1]
    first, end, outer = int(places.min()), int(places.max()) + 1, sizes(x)[:-1]
    groups = x if x.size(-1) == weights.shape[-1] else b.reshape(x, [-1, weights.shape[-1]])
    x = b.reshape(b.concat([groups, b.slice(groups, -1, first, end)], -1), [*outer, -1])
    return x, np.concatenate(
        [weights.clip(-127), (weights - weights.clip(-127))[..., first:end]], -1
    )


def _with_columns_twice(b: ir.Builder, plane: Plane, weights: Array) -> tuple[Plane, Array]:
    """As `narrow_range`, for filters that read one channel."""
    (batch, height, width, channels), old = sizes(plane.image), plane.window
    image = b.reshape(b.concat([plane.image] * 2, -1), [batch, height, 2 * width, channels])
    step = 2 * old.dilations[1]
    wide = np.zeros((*weights.shape[:2], (old.kernel[1] - 1) * step + 2, 1), INT8)
    wide[:, :, ::step], wide[:, :, 1::step] = weights.clip(-127), weights - weights.clip(-127)
    strides, dilations = (old.strides[0], 2 * old.strides[1]), (old.dilations[0], 1)
    return Plane(image, p.Window(wide.shape[1:3], strides, dilations, (0,) * 4)), wide


def layer_quantization(
    x: Quantization, scales: Array, y: Quantization, axis: int = 0
) -> list[Quantization]:
    """Of a layer's input, weights, bias and result."""
    units = np.maximum(scales * np.float32(x.scales[0]), np.finfo(FLOAT32).smallest_normal)
    return [
        x,
        Quantization(tuple(scales.tolist()), 0, axis),
        Quantization(tuple(units.tolist())),
        y,
    ]


@ir.rule(p.CONV(channels_last=True))
def float_convolution(b: ir.Builder, match: ir.Match) -> ir.Value:
    op = match.root
    bias = stored(op["bias"], "the bias") if "bias" in op.operands else np.zeros((), FLOAT32)
    plane = Plane(op["x"], op.attributes["window"])
    return convolution(b, plane, stored(op["w"], "the weight"), bias)


def _pool(b: ir.Builder, operator: str, plane: Plane) -> ir.Value:
    require(plane.window.dilations == (1, 1), "TFLite's pools have no dilation")
    height, width = plane.window.kernel
    options = {"FilterHeight": height, "FilterWidth": width, **plane.options()}
    return emit(b, operator, [plane.image], plane.result(plane.image.size(-1)), (), 1, **options)


@ir.rule(p.MAX_POOL("x", channels_last=True))
def max_pool(b: ir.Builder, match: ir.Match) -> ir.Value:
    x = match["x"]
    require(x.dtype in (INT8, INT16, FLOAT32), f"TFLite does not pool {x.dtype}")
    plane = Plane(x, match.root.attributes["window"])
    return _pool(
        b, "MAX_POOL_2D", plane.padded(b, -np.inf if x.dtype == FLOAT32 else np.iinfo(x.dtype).min)
    )


@ir.rule(ir.operation([p.AVERAGE_POOL, p.INTEGER_AVERAGE_POOL], "x", channels_last=True))
def average_pool(b: ir.Builder, match: ir.Match) -> ir.Value:
    plane = Plane(match["x"], match.root.attributes["window"])
    extents = plane.window.extents(sizes(plane.image)[1:3])
    has_pads = any(each.before or each.after or each.overhang for each in extents)
    plain = plane.padding is not None and not (has_pads and match.root.attribute("count_pads"))
    require(plain, "TFLite's average pool has only SAME or VALID padding")
    return _pool(b, "AVERAGE_POOL_2D", plane)
