"""Operators that work on boxes."""

import numpy as np

from quantir.op_converters.registry import Node, converter
from quantir.op_converters.shared.checks import within
from quantir.op_converters.shared.loop_builder import repeat
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT_TYPES, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype, check_rank
from quantir.runtime.ir.types import Ints


@converter("RoiAlign", versions=(10, 16, 22))
def roi_align(
    b: Builder, x: Value, rois: Value, batch_indices: Value, /, *, node: Node,
    coordinate_transformation_mode: str | None = None, mode: str = "avg", output_height: int = 1,
    output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
) -> Value:  # fmt: skip
    default = "half_pixel" if node.version >= 16 else "output_half_pixel"
    shift = coordinate_transformation_mode or default
    check_choice("coordinate_transformation_mode", shift, ("half_pixel", "output_half_pixel"))
    check_choice("mode", mode, ("avg", "max"))
    return b.emit(
        p.ROI_ALIGN, x, rois, batch_indices, size=(output_height, output_width),
        samples=sampling_ratio, scale=spatial_scale, half_pixel=shift == "half_pixel",
        largest=mode == "max",
    )  # fmt: skip


@converter("NonMaxSuppression", versions=(10, 11))
def non_max_suppression(
    b: Builder, boxes: Value, scores: Value, max_boxes: Value | None = None,
    iou: Value | None = None, min_score: Value | None = None, /, *, center_point_box: int = 0,
) -> Value:  # fmt: skip
    check_choice("center_point_box", center_point_box, (0, 1))
    limits = (
        b.scalar(max_boxes or b.constant(0, INT64), "max_output_boxes_per_class"),
        b.scalar(iou or b.constant(0, FLOAT32), "iou_threshold"),
        min_score and b.scalar(min_score, "score_threshold"),
    )
    return b.emit(p.NON_MAX_SUPPRESSION, boxes, scores, *limits, centered=bool(center_point_box))


def _pool_bins(b: Builder, x: Value, axis: int, first: Value, last: Value, bins: int) -> Value:
    """The maxima of `bins` stretches of `x[first : last + 1]` along axis -2 or -1."""
    step = b.div(b.clamp(b.add(b.sub(last, first), 1), 1), bins)
    edges = b.unsqueeze(b.mul(b.cast(b.arange(bins + 1), FLOAT32), step), [1])
    starts = b.add(b.emit(p.FLOOR, b.slice(edges, 0, 0, -1)), first)
    ends = b.add(b.emit(p.CEIL, b.slice(edges, 0, 1)), first)
    inside = within(b, b.cast(b.arange(b.dim(x, axis)), FLOAT32), starts, b.sub(ends, 1))
    rows = b.unsqueeze(b.move_axis(x, axis, -1), [-2])
    return b.move_axis(b.reduce(b.where(inside, rows, -np.inf), p.Reduction.MAX, [-1]), -1, axis)


@converter("MaxRoiPool", versions=(1, 22))
def max_roi_pool(
    b: Builder, x: Value, rois: Value, /, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Value:
    check_dtype(x, FLOAT_TYPES, "the input")
    check_rank(x, 4, "the input")
    check_rank(rois, 2, "rois")
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ModelError(f"pooled_shape={list(pooled_shape)} must be two positive sizes")
    height, width = pooled_shape

    def one_region(inner: Builder, index: Value, _: list[Value]) -> list[Value]:
        roi = inner.reshape(inner.cast(inner.gather(rois, index, 0), FLOAT32), [5])
        scaled = inner.mul(roi, spatial_scale)
        magnitude = inner.emit(p.FLOOR, inner.add(inner.emit(p.ABS, scaled), 0.5))
        rounded = inner.mul(magnitude, inner.emit(p.SIGN, scaled))  # halves go away from zero
        left, top, right, bottom = (inner.gather(rounded, i, 0) for i in range(1, 5))
        image = inner.gather(x, inner.cast(inner.gather(roi, 0, 0), INT64), 0)
        y = _pool_bins(
            inner, _pool_bins(inner, image, -2, top, bottom, height), -1, left, right, width
        )
        return [inner.where(inner.less(-np.inf, y), y, 0)]  # a bin outside the image gives 0

    (y,) = repeat(b, b.dim(rois, 0), [], one_region)
    return b.reshape(y, [b.dim(rois, 0), b.dim(x, 1), height, width])
