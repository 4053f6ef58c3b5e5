"""Operators that read an image at computed positions."""

import math

from quantir.op_converters.axes import product_of_dims
from quantir.op_converters.checks import checked, within
from quantir.op_converters.norms import widen
from quantir.op_converters.precision import rounded_once
from quantir.op_converters.registry import converter
from quantir.op_converters.windows import kernel_of, window_of
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import END, Builder
from quantir.runtime.ir.dtypes import FLOAT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints, shapes_conflict
from quantir.runtime.primitives.linear import conv_shape

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


@converter("GridSample", versions=(16, 20, 22))
def grid_sample(
    b: Builder, x: Value, grid: Value, /, *, align_corners: int = 0, mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:  # fmt: skip
    return b.emit(
        p.GRID_SAMPLE, x, grid, mode=_OLD_MODES.get(mode, mode), padding_mode=padding_mode,
        align_corners=bool(align_corners),
    )  # fmt: skip


@converter("AffineGrid", versions=(20,))
@rounded_once
def affine_grid(b: Builder, theta: Value, size: Value, /, *, align_corners: int = 0) -> Value:
    """An image is taken for a volume of depth 1, so its rank need not be known at import."""
    check_rank(theta, 3, "theta")
    batch, spatial = b.slice(b.sizes(size), 0, 0, 1), b.slice(b.sizes(size), 0, 2)
    rank = b.dim(spatial, 0)
    rank = checked(b, rank, within(b, rank, 2, 3), "size must have 4 or 5 entries")
    fits = b.equal(b.shape(theta), b.sizes([batch, rank, b.add(rank, 1)]))
    theta = checked(b, theta, fits, "theta does not fit size")
    volume = b.slice(b.sizes([1, spatial]), 0, -3)
    coordinates = []
    for axis in (2, 1, 0):
        count = b.gather(volume, axis, 0)
        steps, length = b.cast(b.arange(count), theta.dtype), b.cast(count, theta.dtype)
        span = b.clamp(b.sub(length, 1), 1) if align_corners else length
        centers = b.div(b.sub(b.add(b.mul(steps, 2), 1), length), span)
        coordinates.append(b.broadcast(b.unsqueeze(centers, range(1, 4 - axis)), [volume, 1]))
    points = b.reshape(b.concat(coordinates, 3), [b.reduce(volume, p.Reduction.PROD), 3])
    columns = b.transpose(theta, (0, 2, 1))
    turned = b.matmul(b.slice(points, 1, 0, rank), b.slice(columns, 1, 0, -1))
    return b.reshape(b.add(turned, b.slice(columns, 1, -1)), [batch, spatial, rank])


def _deformed_grid(b: Builder, x: Value, offset: Value, window: p.Window, groups: int) -> Value:
    """Where each kernel position reads: [batch * groups, positions, outputs..., coordinates]."""
    rank, outputs = window.rank, b.shape(offset, 2)
    shifts = b.reshape(
        offset, [b.mul(b.dim(x, 0), groups), math.prod(window.kernel), rank, outputs]
    )
    coordinates = []
    for axis, size in enumerate(window.kernel):
        later = math.prod(window.kernel[axis + 1 :])
        tap = b.binary(p.MOD, b.div(b.arange(math.prod(window.kernel)), later), size)
        tap = b.sub(b.mul(tap, window.dilations[axis]), window.pads[axis])
        start = b.mul(b.arange(b.dim(offset, 2 + axis)), window.strides[axis])
        regular = b.add(
            b.unsqueeze(tap, range(1, rank + 1)), b.unsqueeze(start, range(1, rank - axis))
        )
        position = b.add(b.gather(shifts, axis, 2), b.cast(regular, offset.dtype))
        length = b.cast(b.dim(x, 2 + axis), offset.dtype)
        coordinates.append(b.unsqueeze(b.sub(b.div(b.add(b.mul(position, 2), 1), length), 1), [-1]))
    return b.concat(coordinates[::-1], -1)


@converter("DeformConv", versions=(19, 22))
def deform_conv(
    b: Builder, x: Value, w: Value, offset: Value, bias: Value | None = None,
    mask: Value | None = None, /, *, dilations: Ints | None = None, group: int = 1,
    kernel_shape: Ints | None = None, offset_group: int = 1, pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_of(w, kernel_shape), strides, dilations, pads, "NOTSET")
    expected = conv_shape(x, w, bias, window, group)
    check_rank(offset, window.rank + 2, "the offsets")
    if offset_group < 1 or shapes_conflict(offset.dims[2:], expected[2:]):
        raise ModelError(f"offsets {offset.type} with offset_group={offset_group} do not fit")
    batch, pixels, taps = b.dim(x, 0), product_of_dims(b, offset, 2, END), math.prod(window.kernel)
    images, depth = b.mul(batch, offset_group), b.div(b.dim(x, 1), offset_group)
    # In float64, the trip to GridSample's coordinates in [-1, 1] and back loses nothing.
    grid = _deformed_grid(b, x, b.cast(offset, FLOAT64), window, offset_group)
    grid = b.reshape(grid, [images, b.mul(pixels, taps), *[1] * (window.rank - 1), window.rank])
    samples = grid_sample(b, b.reshape(widen(b, x), [images, depth, b.shape(x, 2)]), grid)
    samples = b.reshape(samples, [images, depth, taps, pixels])
    if mask is not None:
        samples = b.mul(samples, b.reshape(widen(b, mask), [images, 1, taps, pixels]))
    inner = product_of_dims(b, w, 1, END)
    filters = b.reshape(widen(b, w), [group, b.div(b.dim(w, 0), group), inner])
    y = b.matmul(filters, b.reshape(samples, [batch, group, inner, pixels]))
    y = b.reshape(y, [batch, b.dim(w, 0), b.shape(offset, 2)])
    return b.cast(
        b.add(y, bias and b.unsqueeze(widen(b, bias), range(1, window.rank + 1))), x.dtype
    )
