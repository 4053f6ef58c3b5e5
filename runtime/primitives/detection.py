"""Primitives that work on boxes."""

from typing import NamedTuple

import numpy as np

from quantir.runtime.errors import InputError, ModelError
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT_TYPES, INT64, Array, widened
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, Trait, check_dtype, check_rank, common_dtype
from quantir.runtime.ir.types import Ints, TensorType, equal_dim
from quantir.runtime.ir.writer import Writer
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.window import channels_first, channels_last

_SAMPLE_BYTES = 1 << 20  # regions are sampled this much at a time, to stay in the cache


def _roi_align_type(
    x: Value, rois: Value, images: Value, *, size: Ints, samples: int, scale: float,
    half_pixel: bool, largest: bool,
) -> TensorType:  # fmt: skip
    check_dtype(x, FLOAT_TYPES, "the input")
    check_dtype(images, [INT64], "batch_indices")
    for value, rank, what in ((x, 4, "the input"), (rois, 2, "rois"), (images, 1, "batch_indices")):
        check_rank(value, rank, what)
    equal_dim(rois.dim(1), 4, "the length of a box and 4")
    if min(size) < 1 or samples < 0:
        raise ModelError(f"cannot make an output of {list(size)} with sampling_ratio={samples}")
    count = equal_dim(rois.dim(0), images.dim(0), "the numbers of rois and of batch indices")
    return TensorType(common_dtype(x, rois), (count, x.dim(1), *size))


class _Neighbour(NamedTuple):
    """One of the two pixels beside each sample along an axis: [regions, bins, samples]."""

    pixel: Array
    weight: Array


def _neighbours(start: Array, step: Array, bins: int, samples: int, size: int) -> list[_Neighbour]:
    start, step = start[:, None, None], step[:, None, None]
    edges = start + np.arange(bins, dtype=start.dtype)[:, None] * step
    position = edges + (np.arange(samples, dtype=start.dtype) + 0.5) * step / samples
    inside = (position >= -1) & (position <= size)
    position = np.clip(position, 0, size - 1)
    low = np.floor(position)
    index, fraction = low.astype(INT64), position - low
    return [
        _Neighbour(index, (1 - fraction) * inside),
        _Neighbour(np.minimum(index + 1, size - 1), fraction * inside),
    ]


def _pool_regions(
    pixels: Array, images: Array, rows: list[_Neighbour], columns: list[_Neighbour], largest: bool
) -> Array:
    """From channels-last `pixels` to [regions, rows, columns, channels]."""
    count, height, width, channels = pixels.shape
    indices, weights = [], []
    by_row, by_column = np.s_[:, :, None, :, None], np.s_[:, None, :, None, :]
    for row in rows:
        offsets = (images[:, None, None] * height + row.pixel) * width
        for column in columns:
            indices.append(offsets[by_row] + column.pixel[by_column])
            weights.append(row.weight[by_row] * column.weight[by_column])
    shape = (*indices[0].shape[:3], -1)
    values = pixels.reshape(count * height * width, channels).take(
        np.stack(indices, -1).reshape(shape), 0
    )
    weight = np.stack(weights, -1).reshape(shape)
    if largest:  # of the weighted corners, not of the samples: the standard's test data does so
        return np.asarray((values * weight[..., None]).max(3))
    return np.asarray((weight[..., None, :] @ values)[..., 0, :] / (weight.shape[-1] // 4))


def _roi_align(
    x: Array, rois: Array, images: Array, *, size: Ints, samples: int, scale: float,
    half_pixel: bool, largest: bool,
) -> Array:  # fmt: skip
    if ((images < 0) | (images >= len(x))).any():
        raise InputError(f"a batch index is out of range for a batch of {len(x)}")
    if len(rois) and 0 in x.shape[2:]:
        raise InputError("cannot sample an empty image")
    pixels = np.ascontiguousarray(channels_last(widened(x)))
    corners = widened(rois)[:, [1, 0, 3, 2]] * scale - (0.5 if half_pixel else 0)
    if not np.isfinite(corners).all():
        raise InputError("a region's corner is not finite")
    starts, lengths = corners[:, :2], corners[:, 2:] - corners[:, :2]
    steps = (lengths if half_pixel else np.maximum(lengths, 1)) / np.array(size, corners.dtype)
    grids = np.full(steps.shape, samples) if samples else np.ceil(steps)
    result = np.zeros((len(rois), *size, x.shape[1]), x.dtype)
    for grid in np.unique(grids[(grids > 0).all(1)], axis=0):
        counts = [int(count) for count in grid]
        reserve([4, *counts, *size, x.shape[1] + 8], pixels.dtype)
        alike = np.flatnonzero((grids == grid).all(1))
        chunk = max(1, _SAMPLE_BYTES // max(1, 4 * counts[0] * counts[1] * result[0].nbytes))
        for part in np.split(alike, range(chunk, len(alike), chunk)):
            rows, columns = (
                _neighbours(starts[part, a], steps[part, a], size[a], counts[a], x.shape[2 + a])
                for a in (0, 1)
            )
            result[part] = _pool_regions(pixels, images[part], rows, columns, largest)
    return channels_first(result)


def _export_roi_align(
    w: Writer, *operands: Value, size: Ints, samples: int, scale: float, half_pixel: bool,
    largest: bool,
) -> Value:  # fmt: skip
    return w.node(
        "RoiAlign", *operands, output_height=size[0], output_width=size[1], sampling_ratio=samples,
        spatial_scale=float(scale), mode="max" if largest else "avg",
        coordinate_transformation_mode="half_pixel" if half_pixel else "output_half_pixel",
    )  # fmt: skip


ROI_ALIGN = Primitive(
    "roi_align",
    _roi_align_type,
    _roi_align,
    export=_export_roi_align,
    traits=Trait.COSTLY,
    meaning="ONNX's RoiAlign: cuts each box `rois * scale` of the image `x[images]` into `size`"
    " bins, and averages `samples` x `samples` bilinear samples in each, or about one per"
    " pixel if that is 0. With `largest` it takes the largest weighted pixel instead.",
)


def _suppression_type(
    boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value | None = None, *,
    centered: bool,
) -> TensorType:  # fmt: skip
    for value, what in ((boxes, "boxes"), (scores, "scores")):
        check_dtype(value, [FLOAT32], what)
        check_rank(value, 3, what)
    check_dtype(limit, [INT64], "max_output_boxes_per_class")
    common_dtype(scores, overlap, least)
    for scalar in filter(None, (limit, overlap, least)):
        check_rank(scalar, 0, scalar.label)
    equal_dim(boxes.dim(0), scores.dim(0), "the batch sizes of boxes and scores")
    equal_dim(boxes.dim(1), scores.dim(2), "the numbers of boxes and of scores")
    equal_dim(boxes.dim(2), 4, "the length of a box and 4")
    return TensorType(INT64, (None, 3))


def _survivors(low: Array, high: Array, limit: int, overlap: Array) -> Array:
    """Greedy selection among boxes in order of preference. Corners are [2, boxes]."""
    areas = (high - low).prod(0)
    alive = np.ones(len(areas), bool)
    kept: list[int] = []
    while len(kept) < limit and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        rest, one = np.s_[:, best:], np.s_[:, best, None]
        sides = np.maximum(np.minimum(high[rest], high[one]) - np.maximum(low[rest], low[one]), 0)
        shared = sides[0] * sides[1]
        alive[best:] &= ~(shared / (areas[best] + areas[best:] - shared) > overlap)
        alive[best] = False
    return np.array(kept, INT64)


def box_corners(boxes: Array, centered: bool) -> tuple[Array, Array]:
    first, second = boxes[..., :2], boxes[..., 2:]
    if centered:
        return first - second / 2, first + second / 2
    return np.minimum(first, second), np.maximum(first, second)


def _suppress(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least: Array | None = None, *,
    centered: bool,
) -> Array:  # fmt: skip
    if not 0 <= overlap <= 1:
        raise InputError(f"iou_threshold={overlap} is outside [0, 1]")
    low, high = box_corners(boxes, centered)
    rows = [np.empty((0, 3), INT64)]
    for image, label in np.ndindex(scores.shape[:2]) if scores.size else ():
        order = np.argsort(-scores[image, label], stable=True)
        if least is not None:
            order = order[scores[image, label, order] > least]
        corners = (np.ascontiguousarray(corner[image, order].T) for corner in (low, high))
        kept = order[_survivors(next(corners), next(corners), int(limit), overlap)]
        rows.append(np.stack(np.broadcast_arrays(image, label, kept), 1))
    return np.concatenate(rows, dtype=INT64)


def _export_suppression(w: Writer, *operands: Value, centered: bool) -> Value:
    return w.node("NonMaxSuppression", *operands, center_point_box=centered)


NON_MAX_SUPPRESSION = Primitive(
    "non_max_suppression",
    _suppression_type,
    _suppress,
    export=_export_suppression,
    meaning="Rows of (image, class, box): for each image and class, up to `limit` boxes that"
    " score above `least`, best first, without those whose intersection over union with a"
    " chosen one exceeds `overlap`. Among equal scores the lower index comes first. A box"
    " is two corners, or if `centered` its centre and sizes.",
)
