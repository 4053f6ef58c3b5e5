"""Operators that read an image at other positions: to resize it, or along a grid."""

from dataclasses import replace

from quantir.op_converters.registry import Floats, converter
from quantir.op_converters.shared.checks import checked, within
from quantir.op_converters.shared.precision import rounded_once
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _all_axes(x: Value, target: Value) -> Ints:
    return tuple(range(target.size(0) if x.shape is None else x.rank))


@converter("Resize", versions=(11, 13, 18, 19))
def resize(
    b: Builder, x: Value, roi: Value | None = None, scales: Value | None = None,
    sizes: Value | None = None, /, *, antialias: int = 0, axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0, extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch", mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:  # fmt: skip
    how = p.Resampling(
        mode, coordinate_transformation_mode, nearest_mode, keep_aspect_ratio_policy,
        cubic_coeff_a, antialias, exclude_outside, extrapolation_value,
    )  # fmt: skip
    # Opset 11 has no way to omit the scales but an empty tensor, and exporters kept the habit.
    target = sizes if sizes is not None and sizes.shape != (0,) else scales
    if target is None or (target is sizes and scales and scales.dim(0) not in (0, None)):
        raise ModelError("exactly one of scales and sizes is required")
    axes = axes or _all_axes(x, target)
    whole = b.constant([0] * len(axes) + [1] * len(axes), FLOAT32)  # ONNX Runtime's default
    region = b.cast(roi or whole, FLOAT32) if how.crops else None
    return b.emit(p.RESIZE, x, target, region, axes=axes, how=how)


def _asymmetric(mode: str) -> p.Resampling:
    check_choice("mode", mode, ("nearest", "linear", "bilinear"))
    return p.Resampling("nearest" if mode == "nearest" else "linear", "asymmetric", "floor")


@converter("Upsample", versions=(9, 10))
def upsample(b: Builder, x: Value, scales: Value, /, *, mode: str = "nearest") -> Value:
    return b.emit(p.RESIZE, x, scales, axes=_all_axes(x, scales), how=_asymmetric(mode))


@converter("Upsample", versions=(7,))
def upsample_by_attribute(
    b: Builder, x: Value, /, *, scales: Floats, mode: str = "nearest"
) -> Value:
    return upsample(b, x, b.constant(scales, FLOAT32), mode=mode)


@converter("Resize", versions=(10,))
def resize_asymmetric(b: Builder, x: Value, scales: Value, /, *, mode: str = "nearest") -> Value:
    how, axes = _asymmetric(mode), _all_axes(x, scales)
    if mode == "nearest":  # this version rounds up on the axes that shrink
        shrinking = b.clamp(scales, None, 1)
        x = b.emit(p.RESIZE, x, shrinking, axes=axes, how=replace(how, nearest_mode="ceil"))
        scales = b.clamp(scales, 1)
    return b.emit(p.RESIZE, x, scales, axes=axes, how=how)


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
