"""Resampling along axes, one axis at a time. Coordinates are float32, as in ONNX Runtime."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from quantir.runtime.errors import InputError, ModelError, UnsupportedError, check_choice
from quantir.runtime.ir.attributes import conform_fields
from quantir.runtime.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    integer_range,
    is_float,
    is_integer,
    working_type,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype, check_rank
from quantir.runtime.ir.tracing import Traced, arange, as_type, known, plain, traced, where
from quantir.runtime.ir.types import Ints, TensorType, equal_dim, normalize_axes, static_shape
from quantir.runtime.ir.writer import Writer
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.shaping import as_shape

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
        "tf_half_pixel_for_nn", "tf_crop_and_resize",
    ),
    "nearest_mode": tuple(_ROUNDINGS),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}  # fmt: skip


@dataclass(frozen=True)
class Resampling:
    """The attributes of ONNX's Resize, under their own names."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    keep_aspect_ratio_policy: str = "stretch"
    cubic_coeff_a: float = -0.75
    antialias: int = 0
    exclude_outside: int = 0
    extrapolation_value: float = 0.0

    def __post_init__(self) -> None:
        conform_fields(self)
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    @property
    def selects(self) -> bool:
        return self.mode == "nearest" and not self.crops

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in fields(self)[1:])
        changed = [f"{field.name}={value}" for field, value in values if value != field.default]
        return f"<{' '.join([self.mode, *changed])}>"


class _Axis(NamedTuple):
    """Numbers, or in a decomposition perhaps traced scalars. The last three are float32."""

    size: Any
    outputs: Any
    scale: Any
    start: Any
    end: Any


def _scaled(lengths: Any, target: Any, extents: Any, how: Resampling) -> tuple[Any, Any]:
    """The scale and the size of each axis."""
    if target.dtype == FLOAT32:
        return target, np.floor(lengths * extents * target)
    scales = target.astype(FLOAT32) / np.maximum(lengths, 1)
    if how.keep_aspect_ratio_policy == "stretch":
        return scales, target
    pick = np.minimum if how.keep_aspect_ratio_policy == "not_larger" else np.maximum
    common = reduce(pick, (scales[axis] for axis in range(scales.shape[0])))
    return np.broadcast_to(common, scales.shape), np.floor(common * lengths + 0.5)


def _plan(sizes: Ints, target: Array, roi: Array | None, how: Resampling) -> list[_Axis]:
    lengths = np.array(sizes, FLOAT32)
    starts, ends = (
        np.repeat(np.array([[0], [1]], FLOAT32), len(sizes), 1)
        if roi is None
        else roi.reshape(2, -1)
    )
    if not np.isfinite((ends - starts) * lengths).all():
        raise ModelError(f"the roi from {starts.tolist()} to {ends.tolist()} is not finite")
    if target.dtype == FLOAT32 and not (np.isfinite(target) & (target > 0)).all():
        raise ModelError(f"scales {target.tolist()} must be positive")
    scales, outputs = _scaled(lengths, target, ends - starts, how)
    if not (np.isfinite(outputs) & (outputs >= 0)).all():
        raise ModelError(f"cannot resize to {outputs.tolist()}")
    return list(map(_Axis, sizes, map(int, outputs), scales, starts, ends))


def _resize_type(
    x: Value, target: Value, roi: Value | None = None, *, axes: Ints, how: Resampling
) -> TensorType:
    check_dtype(target, [FLOAT32, INT64], "the scales or sizes")
    check_rank(target, 1, "the scales or sizes")
    equal_dim(target.dim(0), len(axes), "the numbers of scales or sizes and of resized axes")
    if how.crops != (roi is not None):
        raise ModelError("a roi goes with tf_crop_and_resize, and only with that")
    if roi is not None:
        check_dtype(roi, [FLOAT32], "the roi")
        equal_dim(roi.dim(0), 2 * len(axes), "the roi's length and twice the resized axes")
    if how.mode != "nearest" and not (is_float(x.dtype) or is_integer(x.dtype)):
        raise ModelError(f"cannot interpolate values of type {x.dtype}")
    if x.shape is None:
        return TensorType(x.dtype, None)
    dims, stretches = list(x.shape), how.keep_aspect_ratio_policy == "stretch"
    given = as_shape(target) if target.dtype == INT64 and stretches else None
    scales = target.constant if target.dtype == FLOAT32 and roi is None else None
    for index, axis in enumerate(normalize_axes(axes, x.rank)):
        size, dims[axis] = dims[axis], given[index] if given else None
        if scales is not None and scales[index] == 1:
            dims[axis] = size
        elif scales is not None and isinstance(size, int):
            dims[axis] = _plan((size,), scales[index : index + 1], None, how)[0].outputs
    if min(static_shape(dims) or (), default=0) < 0:
        raise ModelError(f"cannot resize to {dims}")
    return TensorType(x.dtype, tuple(dims))


def _coordinates(axis: _Axis, how: Resampling) -> Any:
    """Where in the input each output lies."""
    size, outputs, scale, start, end = (as_type(each, FLOAT32) for each in axis)
    x: Any = arange(axis.outputs).astype(FLOAT32)
    match how.coordinate_transformation_mode:
        case "asymmetric":
            x = x / scale
        case "tf_half_pixel_for_nn":
            x = (x + 0.5) / scale
        case "align_corners":
            x = x * (size - 1) / np.maximum(outputs - 1, 1)
        case "tf_crop_and_resize":
            spread = start * (size - 1) + x * (end - start) * (size - 1) / np.maximum(
                outputs - 1, 1
            )
            x = np.where(outputs == 1, 0.5 * (start + end) * (size - 1), spread)
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - outputs / (scale * size))
            x = (offset + (x.astype(FLOAT64) + 0.5) / scale - 0.5).astype(FLOAT32)
        case "pytorch_half_pixel":
            x = np.where(outputs == 1, x, (x + 0.5) / scale - 0.5)
        case _:
            x = (x + 0.5) / scale - 0.5
    moves = _moves(axis, how)
    return where(moves, x, arange(axis.outputs).astype(FLOAT32)) if isinstance(moves, Traced) else x


def cubic_weights(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(coordinates: Array, axis: _Axis, how: Resampling) -> tuple[Array, Array]:
    """The indices that each output reads and their weights, both [taps, outputs]."""
    squeeze = np.minimum(as_type(axis.scale, FLOAT64), 1) if how.antialias else np.float64(1)
    reach = as_type(np.ceil((1 if how.mode == "linear" else 2) / squeeze), INT64)
    if not any(isinstance(each, Traced) for each in (reach, axis.outputs)):
        reserve([2 * reach, axis.outputs], FLOAT64)
    indices = np.floor(coordinates) + (arange(2 * reach) + 1 - reach).astype(FLOAT64)[:, None]
    distance = np.abs(indices - coordinates) * squeeze
    if how.mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = cubic_weights(distance, how.cubic_coeff_a)
    inside = np.clip(indices, 0, axis.size - 1)
    if how.exclude_outside:
        weights *= indices == inside
    return inside.astype(INT64), weights / weights.sum(0)


def _nearest(axis: _Axis, how: Resampling) -> Any:
    nearest = _ROUNDINGS[how.nearest_mode](_coordinates(axis, how)).astype(INT64)
    return np.clip(nearest, 0, axis.size - 1)


def _resample(x: Any, index: int, axis: _Axis, how: Resampling) -> Any:
    if how.mode == "nearest":
        return x.take(_nearest(axis, how), index)
    indices, weights = _taps(_coordinates(axis, how), axis, how)
    weights = weights.astype(x.dtype)[(..., *[None] * (x.ndim - index - 1))]
    if isinstance(indices.shape[0], Traced):
        return (x.take(indices, index) * weights).sum(index)
    terms = (x.take(indices[tap], index) * weights[tap] for tap in range(indices.shape[0]))
    result: Array = next(terms)
    for term in terms:
        result += term
    return result


def _blend_integers(x: Any, plan: dict[int, _Axis], how: Resampling) -> Any:
    """Linear interpolation as one float32 sum over the corners, to be truncated.

    The standard gives no rounding, and quantized models resize their codes. This is ONNX Runtime's
    formula for channels-first data, down to the order of the terms.
    """
    spatial = range(max(x.ndim - 2 - x.ndim % 2, 0), x.ndim)
    sides = []
    for index in sorted({*spatial, *(a for a, axis in plan.items() if _may_move(axis, how))}):
        size = x.shape[index]
        axis = plan.get(index, _Axis(size, size, np.float32(1), np.float32(0), np.float32(1)))
        last = as_type(size - 1, FLOAT32)
        position = np.clip(_coordinates(axis, how), 0, last)
        low = np.floor(position)
        high = np.minimum(low + 1, last)
        pairs = ((low, high - position), (high, position - low))
        sides.append([(index, i.astype(INT64), np.where(low == high, 0.5, w)) for i, w in pairs])
    check_choice("the number of axes along which integers are resized", len(sides), range(1, 7))
    total = np.zeros((), FLOAT32)
    for corner in product(*sides):
        values, weight = x, np.ones((), FLOAT32)
        for index, indices, weights in reversed(corner):
            if isinstance(x, np.ndarray):
                reserve([*values.shape[:index], len(indices), *values.shape[index + 1 :]], FLOAT32)
            values, weight = values.take(indices, index), weight * _along(weights, index, x.ndim)
        total = total + weight * values.astype(FLOAT32 if x.dtype.itemsize <= 4 else FLOAT64)
    return np.trunc(total)


def _moves(axis: _Axis, how: Resampling) -> Any:
    return how.crops or (axis.scale != 1) | (axis.outputs != axis.size)


def _may_move(axis: _Axis, how: Resampling) -> bool:
    return isinstance(moves := _moves(axis, how), Traced) or bool(moves)


def _fixed_plan(op: Op) -> dict[int, _Axis] | None:
    """The axes that a `resize` changes. None unless their sizes are fixed."""
    x, how = op["x"], op.attributes["how"]
    if x.shape is None or how.crops:
        return None
    axes, target = normalize_axes(op.attributes["axes"], x.rank), op["target"].constant
    if target is None and op["target"].dtype != INT64:
        return None
    pairs = [(x.dim(axis), op.output.dim(axis)) for axis in axes]
    known = [
        (1, 1) if isinstance(old, str) and old == new else static_shape((old, new))
        for old, new in pairs
    ]
    if None in known or any(0 in pair for pair in known if pair):
        return None
    sizes, outputs = zip(*known, strict=True)
    plan = _plan(sizes, np.asarray(outputs if target is None else target), None, how)
    changed = {index: axis for index, axis in zip(axes, plan, strict=True) if _moves(axis, how)}
    return changed if all(isinstance(x.dim(index), int) for index in changed) else None


def read_positions(op: Op) -> dict[int, Array] | None:
    """For each axis that a `resize` changes, where its outputs lie. None unless that is fixed."""
    if (plan := _fixed_plan(op)) is None:
        return None
    how = op.attributes["how"]
    rounded = _ROUNDINGS[how.nearest_mode] if how.mode == "nearest" else np.asarray
    return {n: rounded(_coordinates(axis, how)).clip(0, axis.size - 1) for n, axis in plan.items()}


def read_taps(op: Op) -> list[tuple[int, Array, Array]]:
    """As `axis_taps`, for a `resize` that interpolates and whose positions are fixed."""
    how, plan = op.attributes["how"], _fixed_plan(op) or {}
    return [(n, *_taps(_coordinates(plan[n], how), plan[n], how)) for n in _in_order(plan, how)]


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *[1] * (rank - axis - 1))


def _planned(
    shape: Ints, target: Array, roi: Array | None, axes: Ints, how: Resampling
) -> tuple[dict[int, _Axis], list[int]]:
    """What becomes of each of the `axes`, and the result's shape."""
    axes = normalize_axes(axes, len(shape))
    plan = dict(zip(axes, _plan(tuple(shape[a] for a in axes), target, roi, how), strict=True))
    return plan, [plan[a].outputs if a in plan else size for a, size in enumerate(shape)]


def _resize(
    x: Array, target: Array, roi: Array | None = None, *, axes: Ints, how: Resampling
) -> Array:
    plan, shape = _planned(x.shape, target, roi, axes, how)
    reserve(shape, x.dtype)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if x.size == 0:
        raise InputError(f"cannot resize an empty tensor to {shape}")
    for axis in plan.values():
        reserve([axis.outputs], FLOAT64)
    return np.asarray(_by_plan(x, plan, how))


def _in_order(plan: dict[int, _Axis], how: Resampling) -> list[int]:
    """The axes that change. Shrinking ones go first, so that no intermediate is the largest."""
    order = sorted(plan, reverse=True)
    if not any(isinstance(axis.scale, Traced) for axis in plan.values()):
        order.sort(key=lambda index: plan[index].scale)
    return [index for index in order if _may_move(plan[index], how)]


def axis_taps(
    shape: Ints, target: Array, *, axes: Ints, how: Resampling
) -> Iterator[tuple[int, Array, Array | None]]:
    """Without cropping: each axis in turn, the indices that it reads, and any weights for those."""
    plan, resized = _planned(shape, target, None, axes, how)
    reserve(resized, FLOAT64)
    for index in _in_order(plan, how):
        if not (axis := plan[index]).outputs:
            raise InputError("an empty result has no taps")
        if how.mode == "nearest":
            yield index, _nearest(axis, how), None
        else:
            yield index, *_taps(_coordinates(axis, how), axis, how)


def _by_plan(x: Any, plan: dict[int, _Axis], how: Resampling) -> Any:
    rounds = how.mode != "nearest" and is_integer(x.dtype)
    if rounds and how.mode == "linear" and not how.antialias:
        y = _blend_integers(x, plan, how)
    else:
        wide = x.dtype if how.mode == "nearest" else FLOAT64 if rounds else working_type(x.dtype)
        y = x.astype(wide, copy=False)
        for index in _in_order(plan, how):
            y = _resample(y, index, plan[index], how)
    for index, axis in plan.items() if how.crops else ():
        coordinates = _along(_coordinates(axis, how), index, x.ndim)
        outside = (coordinates < 0) | (coordinates > axis.size - 1)
        y = np.where(outside, np.asarray(how.extrapolation_value).astype(y.dtype), y)
    if rounds:
        y = np.clip(np.rint(y.astype(FLOAT64)), *integer_range(x.dtype))
    return y.astype(x.dtype, copy=False)


def _traced_plan(x: Any, target: Any, roi: Any, axes: Ints, how: Resampling) -> dict[int, _Axis]:
    """With numbers for all that is known. An open size that provably stays is left out."""
    axes, count = normalize_axes(axes, x.ndim), len(axes)
    result = _resize_type(x.value, target.value, plain(roi), axes=axes, how=how).shape or ()
    roi = np.repeat(np.array([0, 1], FLOAT32), count) if roi is None else roi
    sizes = x.vector(*(x.shape[axis] for axis in axes))
    scales, outputs = _scaled(sizes.astype(FLOAT32), target, roi[count:] - roi[:count], how)
    plan = {}
    for at, index in enumerate(axes):
        fields = x.shape[index], outputs.astype(INT64)[at], scales[at], roi[at], roi[count + at]
        axis = _Axis(*map(known, fields))
        stays = result[index] is not None and result[index] == x.value.dim(index)
        stays |= target.dtype != INT64 and not isinstance(axis.scale, Traced) and axis.scale == 1
        if how.crops or not (stays and isinstance(axis.size, Traced)):
            plan[index] = axis
    return plan


def _decompose_resize(
    x: Any, target: Any, roi: Any = None, *, axes: Ints, how: Resampling, exact: bool = True
) -> Any:
    """Only the run could tell in which order the axes go, and the last bits depend on that."""
    plan = _traced_plan(x, target, roi, axes, how)
    is_open = any(isinstance(field, Traced) for axis in plan.values() for field in axis)
    return None if exact and is_open and how.mode != "nearest" else _by_plan(x, plan, how)


def _export_resize(
    w: Writer, x: Value, target: Value, roi: Value | None = None, *, axes: Ints, how: Resampling
) -> Value:
    if how.coordinate_transformation_mode == "tf_half_pixel_for_nn":  # only opset 11 has it
        if (how.mode, how.nearest_mode) != ("nearest", "floor"):
            raise UnsupportedError("tf_half_pixel_for_nn is exported only as nearest with floor")
        how = replace(
            how, coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil"
        )
    if how.mode != "nearest" and is_integer(x.dtype):
        w.caveat("the standard does not say how interpolated integers round")
    values = ((field, getattr(how, field.name)) for field in fields(how))
    changed = {field.name: value for field, value in values if value != field.default}
    return w.node(
        "Resize", x, roi, *((target,) if target.dtype == FLOAT32 else (None, target)),
        since=19 if how.coordinate_transformation_mode == "half_pixel_symmetric" else 0,
        axes=None if x.shape is not None and axes == tuple(range(x.rank)) else axes,
        **changed,
    )  # fmt: skip


RESIZE = Primitive(
    "resize",
    _resize_type,
    _resize,
    export=_export_resize,
    decompose=traced(_decompose_resize),
    approximate=traced(partial(_decompose_resize, exact=False)),
    error=1e-6,
    traits=Trait.ANY_ORDER | Trait.WIDENS,
    carries=lambda op: ("x",) * op.attributes["how"].selects,
    axes=("axes",),
    accuracy=Accuracy.BLEND,
    meaning="ONNX's Resize along `axes`, for which `target` holds float32 scales or int64 sizes."
    " `roi` is given only to crop. Interpolated integers round to nearest even and"
    " saturate, but are truncated in linear mode without antialiasing.",
)
