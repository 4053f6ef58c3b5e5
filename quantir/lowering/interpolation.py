"""How far a linear resize in fixed point can be from ONNX's, and the forms that TFLite lacks."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT32, Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.primitives.fixed_point.images import COORDINATES, PIXEL, fixed_positions

BLEND_BITS = 23  # what the 255 steps between two codes leave of int32
FINE_BITS = 14  # what the steps between two 16-bit codes leave of a factor of `mul_high`
_PIXELS = PIXEL, 2**32  # TFLite Micro rounds the positions, and XNNPACK hardly does


def nearest_coordinates(x: Value, positions: Mapping[int, Array]) -> tuple[str, float]:
    """Those of `integer_resize` that suit the positions best, and the worst error in steps."""

    def placed(coordinates: str, pixel: int) -> list[tuple[Array, Array]]:
        pairs = []
        for axis, exact in positions.items():
            at = fixed_positions(size := x.size(axis), len(exact), coordinates, pixel) / pixel
            pairs.append((np.where(at < size, at.clip(0, size - 1), np.inf), exact))
        return pairs

    def drifts(coordinates: str) -> list[float]:
        return [_drift(placed(coordinates, pixel)) for pixel in _PIXELS]

    best = min(COORDINATES, key=drifts)
    return best, max(_worst_error(placed(best, pixel)) for pixel in _PIXELS)


def _drift(axes: Sequence[tuple[Array, Array]]) -> float:
    return max(float(np.abs(first - second).max()) for first, second in axes)


def _worst_error(axes: Sequence[tuple[Array, Array]]) -> float:
    """It is met where the pixels that gain weight are 255 steps above those that lose it."""
    if (drift := _drift(axes)) > 1 / 32:
        return 255 * drift  # at least, which is far too much
    weights = []
    for pair in map(np.array, axes):
        fractions = np.unique((pair - np.floor(pair.min(0))).round(5), axis=1)
        weights.append((1 - np.abs(fractions[..., None] - np.arange(3))).clip(0))
    first, second = (reduce(np.multiply.outer, each) for each in zip(*weights, strict=True))
    return 255 / 2 * float(np.abs(first - second).sum(tuple(range(1, first.ndim, 2))).max())


def blend(b: Builder, codes: Value, axes: Sequence[tuple[int, Array]], bits: int) -> Value:
    """The interpolated codes times 2^bits, in int32. The axes share those bits."""
    if not axes:
        return b.cast(codes, INT32)
    (axis, positions), own = axes[0], bits // len(axes)
    before, share = np.divmod(np.rint(positions * 2.0**own).astype(np.int64), 1 << own)
    share = share.reshape(-1, *[1] * (codes.rank - axis - 1))
    terms = []
    for index, weight in ((before, (1 << own) - share), (before + 1, share)):
        pixels = b.gather(codes, b.constant(index.clip(0, codes.size(axis) - 1), INT32), axis)
        terms.append(b.mul(blend(b, pixels, axes[1:], bits - own), b.constant(weight, INT32)))
    return b.add(*terms)


def fine_blend(b: Builder, codes: Value, axes: Sequence[tuple[int, Array]]) -> Value:
    """The interpolated codes times 2^FINE_BITS, with weights of 30 bits."""
    if not axes:
        return b.mul(b.cast(codes, INT32), 1 << FINE_BITS)
    axis, positions = axes[0]
    before, share = np.divmod(np.rint(positions * 2.0**30).astype(np.int64), 1 << 30)
    places = (index.clip(0, codes.size(axis) - 1) for index in (before, before + 1))
    first, second = (
        fine_blend(b, b.gather(codes, b.constant(each, INT32), axis), axes[1:]) for each in places
    )
    weights = b.constant(share.reshape(-1, *[1] * (codes.rank - axis - 1)), INT32)
    return b.add(first, b.emit(p.MUL_HIGH, b.sub(second, first), weights))


def filtered(b: Builder, numbers: Value, taps: Sequence[tuple[int, Array, Array]]) -> Value:
    """Any resize of int32 numbers, over 2 for each axis, since a cubic weight may be above 1."""
    for axis, indices, weights in taps:
        halves = np.rint(weights * 2**29).reshape(*weights.shape, *[1] * (numbers.rank - axis - 1))
        terms = (
            b.emit(p.MUL_HIGH, b.gather(numbers, b.constant(at, INT32), axis), b.constant(w, INT32))
            for at, w in zip(indices, halves, strict=True)
        )
        numbers = reduce(b.add, terms)
    return numbers
