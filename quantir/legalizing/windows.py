"""Plainer forms of convolutions and pools, with their channels first or last."""

from dataclasses import replace
from functools import reduce

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import require, sizes, stored
from quantir.runtime.ir.dtypes import INT32
from quantir.runtime.primitives.images.channels_last import IMAGES, channel_axis
from quantir.runtime.primitives.images.pooling import window_counts

_CONVOLUTIONS = p.CONV, p.CONV_INTEGER
_WINDOWED = ir.operation([*_CONVOLUTIONS, p.MAX_POOL, p.AVERAGE_POOL, p.INTEGER_AVERAGE_POOL], "x")


def _spatial_axes(op: ir.Op) -> range:
    first = 1 if op.attribute("channels_last") else 2
    return range(first, first + op.attributes["window"].rank)


def _again(b: ir.Builder, op: ir.Op, operands: dict[str, ir.Value], **changes: object) -> ir.Value:
    return b.emit(op.primitive, *(op.operands | operands).values(), **{**op.attributes, **changes})


@ir.rule(_WINDOWED)
def one_d_as_two_d(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A row becomes an image with a height of 1."""
    op, row = match.root, match.root.attributes["window"]
    if row.rank != 1:
        return None
    (axis,), (before, after) = _spatial_axes(op), row.pads

    def image(x: ir.Value) -> ir.Value:
        if x.constant is None:
            return b.unsqueeze(x, [axis])
        return b.constant(np.expand_dims(x.constant, axis))  # at once, however large

    window = replace(
        row, kernel=(1, *row.kernel), strides=(1, *row.strides), dilations=(1, *row.dilations),
        pads=(0, before, 0, after),
    )  # fmt: skip
    images = {name: image(x) for name, x in op.operands.items() if name in IMAGES}
    return b.squeeze(_again(b, op, images, window=window), [axis])


@ir.rule(_WINDOWED)
def three_d_as_two_d(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Axes that the window does not slide along join the batch, or each other.

    A max pool that slides along all three is one of each kind.
    """
    op, old = match.root, match.root.attributes["window"]
    if old.rank != 3:
        return None
    axes = zip(old.kernel, old.strides, old.pads[:3], old.pads[3:], strict=True)
    deep, *flat = (each != (1, 1, 0, 0) for each in axes)
    if not any(flat):
        axis, window = _spatial_axes(op)[1], _along(old, 0, None)
    elif not deep and op.attribute("channels_last"):
        axis, window = 0, _along(old, 1, 2)
    elif deep and op.primitive is p.MAX_POOL:
        planes = _again(b, op, {}, window=_along(old, None, 1, 2))
        return _again(b, op, {"x": planes}, window=_along(old, 0, None, None))
    else:
        return None
    images = {
        name: b.reshape(x, [*sizes(x)[:axis], -1, *sizes(x)[axis + 2 :]])
        for name, x in op.operands.items()
        if name in IMAGES
    }
    return b.reshape(_again(b, op, images, window=window), sizes(op.output))


@ir.rule(ir.operation(_CONVOLUTIONS, "x", channels_last=True))
def depth_into_channels(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """In three dimensions, the planes under a convolution's window become one of more channels."""
    op, w, window = match.root, match.root["w"], match.root.attributes["window"]
    if window.rank != 3:
        return None
    zero = op.operands.get("x_zero_point")
    deep = _along(_explicit(window, match["x"]), 0, None, None)
    x, _ = padded(b, match["x"], deep, stored(zero, "a zero point").item() if zero else 0)
    (stride, *_), (step, *_), depth = window.strides, window.dilations, op.output.size(1)
    starts = range(0, window.span(0), step)
    planes = [b.slice(x, 1, start, start + (depth - 1) * stride + 1, stride) for start in starts]
    x = b.concat([b.reshape(plane, [-1, w.size(-1)]) for plane in planes], 1)
    filters = np.moveaxis(stored(w, "the weight"), 1, 3)
    images = {
        "x": b.reshape(x, [op.output.size(0) * depth, *sizes(match["x"])[2:4], -1]),
        "w": b.constant(filters.reshape(*filters.shape[:3], -1)),
    }
    return b.reshape(_again(b, op, images, window=_along(window, 1, 2)), sizes(op.output))


def _along(window: p.Window, *axes: int | None) -> p.Window:
    """Some of its axes. None is one along which it does not slide."""

    def picked(numbers: tuple[int, ...], idle: int = 1) -> tuple[int, ...]:
        return tuple(idle if axis is None else numbers[axis] for axis in axes)

    return replace(
        window, kernel=picked(window.kernel), strides=picked(window.strides),
        dilations=picked(window.dilations),
        pads=picked(window.pads, 0) + picked(window.pads[window.rank :], 0),
    )  # fmt: skip


@ir.rule(_WINDOWED)
def exact_strides(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """The pads are spelled out, and the last window ends where the padded input does."""
    op, x, window = match.root, match["x"], match.root.attributes["window"]
    befores, afters = [], []
    for n, axis in enumerate(_spatial_axes(op)):
        size = sizes(x)[axis]
        extent = window.extent(n, size)
        require(not (extent.overhang and op.attribute("count_pads")), "an overhang does not count")
        end = (extent.outputs - 1) * window.strides[n] + window.span(n) - extent.before
        require(end > 0, "its windows see only padding")
        if end < size:
            x = b.slice(x, axis, 0, end)
        befores.append(extent.before)
        afters.append(max(end - size, 0))
    exact = p.Window(window.kernel, window.strides, window.dilations, (*befores, *afters))
    return None if (x, exact) == (match["x"], window) else _again(b, op, {"x": x}, window=exact)


@ir.rule(ir.operation(_CONVOLUTIONS, "x"))
def split_groups(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Each group gets a convolution of its own."""
    op, groups = match.root, match.root.attributes["group"]
    if groups == 1:
        return None

    def part(x: ir.Value, axis: int, group: int) -> ir.Value:
        length = sizes(x)[axis] // groups
        return b.slice(x, axis, group * length, (group + 1) * length)

    axes = {name: 0 for name, x in op.operands.items() if x.rank and x.dim(0) != 1}
    axes["x"] = channel_axis(op)
    parts = [
        _again(b, op, {name: part(op[name], axis, group) for name, axis in axes.items()}, group=1)
        for group in range(groups)
    ]
    return b.concat(parts, channel_axis(op))


@ir.rule(p.AVERAGE_POOL("x", channels_last=True))
def average_by_convolution(b: ir.Builder, match: ir.Match) -> ir.Value:
    """Each window's sum, by a convolution with ones, over the number of its elements."""
    x, window = match["x"], match.root.attributes["window"]
    _, *spatial, channels = sizes(x)
    counts = window_counts(window, tuple(spatial), match.root.attributes["count_pads"])
    ones = b.constant(np.ones((channels, *window.kernel, 1)), x.dtype)
    sums = b.emit(p.CONV, x, ones, window=_explicit(window, x), group=channels, channels_last=True)
    return b.div(sums, b.constant(np.maximum(counts, 1)[..., None], x.dtype))


@ir.rule(p.INTEGER_AVERAGE_POOL("x", channels_last=True))
def average_by_slices(b: ir.Builder, match: ir.Match) -> ir.Value:
    """Each window's sum in int32, along one axis at a time, over the number of its codes."""
    x, y, window = match["x"], match.root.output, match.root.attributes["window"]
    counts = window_counts(window, sizes(x)[1:-1], False).clip(1)[..., None]
    require(int(counts.max()) << 8 * x.dtype.itemsize <= 2**31, "its sums might overflow int32")
    sums = b.cast(padded(b, x, window, 0)[0], INT32)
    for n, (taps, stride) in enumerate(zip(window.kernel, window.strides, strict=True)):
        starts, reach = np.arange(taps) * window.dilations[n], (y.size(n + 1) - 1) * stride + 1
        sums = reduce(b.add, (b.slice(sums, n + 1, s, s + reach, stride) for s in starts.tolist()))
    halves = b.mul(b.clamp(sums, -1, 1), b.constant(counts // 2, INT32))
    return b.cast(b.div(b.add(sums, halves), b.constant(counts, INT32)), y.dtype)


def _explicit(window: p.Window, x: ir.Value) -> p.Window:
    extents = window.extents(sizes(x)[1:-1])
    pads = (*(e.before for e in extents), *(e.after + e.overhang for e in extents))
    return p.Window(window.kernel, window.strides, window.dilations, pads)


def padded(b: ir.Builder, x: ir.Value, window: p.Window, fill: float) -> tuple[ir.Value, p.Window]:
    """A channels-last image with the window's padding around it, and the window without any."""
    window, rank = _explicit(window, x), window.rank
    pads = b.sizes([0, *window.pads[:rank], 0, 0, *window.pads[rank:], 0])
    image = b.emit(p.PAD, x, pads, b.like(fill, x), mode=p.PadMode.CONSTANT)
    return image, replace(window, pads=(0, 0) * rank)
