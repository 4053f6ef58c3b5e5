"""Reading a tensor between its elements, as ONNX's GridSample does."""

import math
from itertools import product

import numpy as np

from quantir.runtime.errors import InputError, check_choice
from quantir.runtime.ir.dtypes import FLOAT64, FLOAT_TYPES, INT64, Array, is_float, widened
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, Trait, check_dtype, check_rank
from quantir.runtime.ir.types import TensorType, equal_dim
from quantir.runtime.ir.writer import as_node
from quantir.runtime.limits import reserve
from quantir.runtime.primitives.resizing import cubic_weights
from quantir.runtime.primitives.window import channels_first, channels_last

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_MAX_AXES = 6  # the work grows exponentially with them


def _grid_sample_type(
    x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: bool
) -> TensorType:
    check_choice("mode", mode, tuple(_OFFSETS))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_dtype(grid, FLOAT_TYPES, "the grid")
    if x.shape is None or grid.shape is None:
        return TensorType(x.dtype, None)
    check_choice("the number of spatial axes", x.rank - 2, range(1, _MAX_AXES + 1))
    check_rank(grid, x.rank, "the grid")
    equal_dim(grid.dim(-1), x.rank - 2, "the numbers of coordinates and of spatial axes")
    batch = equal_dim(x.dim(0), grid.dim(0), "the batch sizes of the input and the grid")
    return TensorType(x.dtype, (batch, x.dim(1), *grid.shape[1:-1]))


def _reflected(position: Array, size: int, align_corners: bool) -> Array:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    mirrored = low + span - np.abs(np.mod(position - low, max(2 * span, 1)) - span)
    return np.where((position < low) | (position > low + span), mirrored, position)


def _taps(
    coordinate: Array, size: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """The indices along one axis that each sample reads, with their weights."""
    position = (
        (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    )
    position = np.clip(position, -(2.0**40), 2.0**40)  # infinities lie outside like any far point
    base = np.rint(position) if mode == "nearest" else np.floor(position)
    taps = []
    for offset in _OFFSETS[mode]:
        index, distance = base + offset, np.abs(position - base - offset)
        weight = cubic_weights(distance, -0.75) if mode == "cubic" else 1 - distance
        if mode == "nearest":
            weight = np.ones_like(distance)
        if padding_mode == "reflection":
            index = _reflected(index, size, align_corners)
        inside = np.clip(np.nan_to_num(index), 0, size - 1)
        taps.append(
            (
                inside.astype(INT64),
                weight * (inside == index) if padding_mode == "zeros" else weight,
            )
        )
    return taps


def _grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    if 0 in x.shape[2:]:
        raise InputError("cannot sample an empty image")
    exact = is_float(x.dtype) or mode == "nearest"
    pixels = channels_last(widened(x) if exact else x.astype(FLOAT64))
    shape = (*grid.shape[:-1], x.shape[1])
    reserve(shape, pixels.dtype)
    axes = [
        _taps(widened(grid[..., -1 - axis]), size, mode, padding_mode, align_corners)
        for axis, size in enumerate(x.shape[2:])
    ]
    images = np.indices(shape[:-1], sparse=True)[0]
    result = np.zeros(shape, pixels.dtype)
    for corner in product(*axes):
        indices, weights = zip(*corner, strict=True)
        weight = np.asarray(math.prod(weights), pixels.dtype)[..., None]
        np.add(result, pixels[(images, *indices)] * weight, out=result, where=weight != 0)
    return channels_first(result.astype(x.dtype, copy=False))


GRID_SAMPLE = Primitive(
    "grid_sample",
    _grid_sample_type,
    _grid_sample,
    export=as_node("GridSample", since=20),
    traits=Trait.COSTLY,
    meaning="ONNX's GridSample: reads a channels-first `x` at the points of `grid`, whose last"
    " axis lists coordinates in [-1, 1], that of the last spatial axis first.",
)
