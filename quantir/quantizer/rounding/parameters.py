"""From ranges to scales and a zero point."""

from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, Array, DType, integer_range

SMALLEST_SCALE = 2.0**-40  # products and quotients of three scales stay ordinary float32 numbers
_HEADROOM = 2  # 16 bits can spare one for values beyond those that calibration saw


@dataclass(frozen=True)
class Parameters:
    """The codes stand for a tensor's values over their channels' ratios.

    So there is one scale and one zero point, and a layer can sum over channels in integers.
    """

    scale: Array
    zero_point: Array
    ratios: Array | None = None
    """Shaped to broadcast against the tensor."""

    @property
    def relative(self) -> Array:
        """The ratios in a row, which has one entry if there are none."""
        return np.ones(1, FLOAT32) if self.ratios is None else self.ratios.ravel()

    @property
    def steps(self) -> Array:
        return self.scale if self.ratios is None else self.scale * self.ratios

    @property
    def is_wide(self) -> bool:
        return self.zero_point.itemsize > 1

    @property
    def reach(self) -> float:
        """The largest magnitude that the codes stand for."""
        ends = np.subtract(integer_range(self.zero_point.dtype), int(self.zero_point))
        return float(np.abs(ends).max() * self.scale)

    def clipped(self, x: Array) -> Array:
        """What is left of `x` within the range of the codes, without any rounding."""
        ends = (end - int(self.zero_point) for end in integer_range(self.zero_point.dtype))
        return np.asarray(x.clip(*(end * self.steps for end in ends)))

    def rounded(self, x: Array) -> Array:
        """What quantizing and dequantizing makes of `x`."""
        return np.asarray(np.rint(self.clipped(x.astype(FLOAT32)) / self.steps) * self.steps)


@dataclass(frozen=True)
class Activations:
    """How activations are quantized."""

    dtype: DType
    symmetric: bool

    @property
    def steps(self) -> int:
        return int(np.ptp(integer_range(self.dtype)))

    def solve(self, low: float, high: float, ratios: Array | None = None) -> Parameters:
        (scale,), offset = self.scales(np.array([low]), np.array([high]))
        scale = scale * (_HEADROOM if self.dtype.itemsize > 1 else 1) or 1 / 255  # all were zeros
        zero_point = np.array(integer_range(self.dtype)[0] + offset, self.dtype)
        return Parameters(np.array(max(scale, SMALLEST_SCALE), FLOAT32), zero_point, ratios)

    def scales(self, low: Array, high: Array) -> tuple[Array, int]:
        """One for each range, and the one number of codes below zero that suits them all best."""
        below, above = np.maximum(-low, 0).astype(FLOAT64), np.maximum(high, 0).astype(FLOAT64)
        steps = self.steps
        if self.symmetric:
            return np.maximum(below, above) / (steps // 2), steps // 2 + 1
        offset = _best_offset(below, above, 255)
        if steps > 255:  # a side with values needs codes, which half a step no longer gives
            offset = int(np.clip(offset, below.any(), 255 - above.any())) * (steps // 255)
        return _scales(below, above, np.asarray(offset), steps), offset

    def apart(self, low: Array, high: Array, axis: int) -> Parameters:
        """For channels that no layer reads, which may so be any number of times narrower."""
        sizes = np.maximum(-low, high)
        shares = np.where(sizes > 0, _HEADROOM * sizes / (sizes.max() or 1), 1).clip(2.0**-24, 1)
        return replace(self, symmetric=True).solve(0, sizes.max(), along(axis, shares))


def along(axis: int, values: Array) -> Array:
    """Shaped to broadcast along an axis that is counted from the end."""
    return values.astype(FLOAT32).reshape(-1, *[1] * (-1 - axis))


def _scales(below: Array, above: Array, offset: Array, steps: int) -> Array:
    """The smallest scales that hold the ranges, with `offset` codes below zero.

    A side without codes still has the half step that rounds to zero.
    """
    scales: Array = np.maximum(
        below / np.maximum(offset, 0.5), above / np.maximum(steps - offset, 0.5)
    )
    return scales


def _best_offset(below: Array, above: Array, steps: int) -> int:
    """It makes the product of the scales least, since a narrow channel may matter as much."""
    live = (below > 0) | (above > 0)
    below, above = np.unique([below[live], above[live]], axis=1)  # order and repeats do not count
    return int(np.log(_scales(below, above, np.arange(steps + 1)[:, None], steps)).sum(1).argmin())
