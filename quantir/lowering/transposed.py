"""Turns a transposed convolution into a plain one of an image with zeros between its pixels.

The importer writes it as a product whose overlapping blocks are added up. That sum comes after
the scales, so it would stay in floats.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Pattern, constant, rule
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.ir.types import element_count, static_shape
from quantir.runtime.passes.qdq.stored import stored_array
from quantir.runtime.primitives.quantized.quantization import spread

_IMAGE = p.RESHAPE("x") | "x"
_DEQUANTIZED = p.DEQUANTIZE(constant(), constant(), constant()).named("real")
_WEIGHTS = (p.RESHAPE(_DEQUANTIZED) | _DEQUANTIZED | Pattern()).named("w")
_PRODUCT = p.MATMUL(p.TRANSPOSE(_IMAGE.named("rows")).named("left"), _WEIGHTS)
_COLUMNS = p.TRANSPOSE(_PRODUCT).named("blocks")


@rule(p.COL2IM(p.RESHAPE(_COLUMNS) | _COLUMNS).shared())
def as_convolution(b: Rewriter, match: Match) -> Value | None:
    x, w, y, window = match["x"], match["w"], match.root.output, match.root.attributes["window"]
    sizes, rank = static_shape(x.dims[2:]), window.rank
    if sizes is None or static_shape(y.dims[1:]) is None or static_shape(w.shape) is None:
        raise NoMatchError("a transposed convolution needs fixed sizes: give shapes= or --dim")
    *groups, depth, _ = w.dims
    swapped = (*range(w.rank - 1), w.rank, w.rank - 1)
    if (
        any(match.op(name).attributes["perm"] != swapped for name in ("left", "blocks"))
        or match["rows"].dims[1:] != (*groups, depth, np.prod(sizes))
        or x.dim(1) != element_count([*groups, depth])
        or sizes != window.output_dims(y)
        or y.dims[2:]
        != tuple((n - 1) * window.strides[a] + window.span(a) for a, n in enumerate(sizes))
        or len(groups) > 1
    ):
        return None  # some other use of Col2Im
    group = x.size(1) // w.size(-2)

    def filters(matrix: Array) -> Array:
        grouped = matrix.reshape(group, w.size(-2), -1, *window.kernel).swapaxes(1, 2)
        flipped = np.flip(grouped, tuple(range(3, 3 + rank)))
        return np.ascontiguousarray(flipped.reshape(y.size(1), w.size(-2), *window.kernel))

    if "real" in match.values and [n for _, n in match.op("real").attributes["blocks"]] in (
        [],
        [1],
    ):
        weights = _codes(b, match, filters)
    elif (numbers := stored_array(w, b.uses)) is not None:
        weights = b.constant(filters(numbers))  # in which fusion finds the codes, if there are any
    else:
        return None
    spaced = {axis + 2: step for axis, step in enumerate(window.strides) if step > 1}
    if spaced:
        x = b.emit(p.DILATE, x, b.like(0, x), axes=tuple(spaced), steps=tuple(spaced.values()))
    pads = tuple(window.span(axis) - 1 for axis in range(rank)) * 2
    whole = p.Window(window.kernel, (1,) * rank, window.dilations, pads)
    return b.emit(p.CONV, x, weights, window=whole, group=group)


def _codes(b: Rewriter, match: Match, filters: Callable[[Array], Array]) -> Value:
    op = match.op("real")
    codes, *parameters = (np.asarray(value.constant) for value in op.inputs)
    if not op.attributes["blocks"]:
        return b.dequantize(b.constant(filters(codes)), op["x_scale"], op["x_zero_point"])
    spreads = (spread(each, codes.shape, op.attributes["blocks"]) for each in parameters)
    rows = [filters(np.broadcast_to(each, codes.shape)) for each in spreads]
    rows = [each.reshape(len(each), -1) for each in rows]
    if any((each != each[:, :1]).any() for each in rows):
        raise NoMatchError("the scales of the weight vary along an axis that is summed over")
    scale, zero_point = (b.constant(each[:, 0].copy()) for each in rows)
    return b.dequantize(b.constant(filters(codes)), scale, zero_point, ((0, 1),))


@rule(
    p.PAD(p.CONV(channels_last=False).named("y"), constant("margins"), 0, mode=p.PadMode.CONSTANT)
)
def crop_by_padding_less(b: Rewriter, match: Match) -> Value | None:
    """Past a whole transposed convolution's edge, more padding gives zeros as the margins do."""
    op, margins = match.op("y"), np.reshape(match["margins"].ints() or (), (2, -1))
    window = op.attributes["window"]
    whole = tuple(window.span(axis) - 1 for axis in range(window.rank)) * 2
    if (window.pads, set(window.strides), window.auto_pad) != (whole, {1}, p.AutoPad.NOTSET):
        return None
    if "bias" in op.operands or margins[:, :2].any():
        return None
    x, pads = op["x"], window.pads + margins[:, 2:].ravel()
    if pads.min() < 0:  # no output reads these pixels
        margins[:, 2:] = pads.clip(None, 0).reshape(2, -1)
        x = b.emit(p.PAD, x, b.constant(margins.ravel()), b.like(0, x), mode=p.PadMode.CONSTANT)
    less = replace(window, pads=tuple(pads.clip(0).tolist()))
    return b.emit(p.CONV, x, op["w"], **{**op.attributes, "window": less})
