"""Operators that resample a tensor to another size."""

from dataclasses import replace

from quantir.op_converters.registry import Floats, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints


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
    region = b.cast(roi, FLOAT32) if roi and how.crops else None
    return b.emit(p.RESIZE, x, target, region, axes=axes or _all_axes(x, target), how=how)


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
