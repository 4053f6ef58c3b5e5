"""Operators that work on boxes."""

from quantir.op_converters.registry import Node, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, INT64
from quantir.runtime.ir.graph import Value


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
    b: Builder, boxes: Value, scores: Value, limit: Value | None = None,
    overlap: Value | None = None, least: Value | None = None, /, *, center_point_box: int = 0,
) -> Value:  # fmt: skip
    check_choice("center_point_box", center_point_box, (0, 1))
    return b.emit(
        p.NON_MAX_SUPPRESSION,
        boxes,
        scores,
        b.scalar(limit or b.constant(0, INT64), "max_output_boxes_per_class"),
        b.scalar(overlap or b.constant(0, FLOAT32), "iou_threshold"),
        least and b.scalar(least, "score_threshold"),
        centered=bool(center_point_box),
    )
