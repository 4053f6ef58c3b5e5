"""From ranges to scales and a zero point."""

from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, Array, DType, integer_range
from quantir.runtime.primitives.quantized.quantization import dequantize, quantize

SMALLEST_SCALE = 2.0**-40  # products and quotients of three scales stay ordinary float32 numbers
_POWER = 0.7
_FLOOR = 1 / 8
_HEADROOM = 2  # 16 bits can spare one for values beyond those that calibration saw


@dataclass(frozen=True)
class Parameters:
    scale: Array
    """A float32 scalar, or one for each channel."""
    zero_point: Array
    """Always a scalar: only then can a layer sum over channels in integers."""
    axis: int | None = None

    @property
    def widest(self) -> Array:
        return np.asarray(self.scale.max())

    @property
    def relative(self) -> Array:
        """What is left of each channel's scale if the codes are read with the widest one."""
        return np.asarray(self.scale.astype(FLOAT64) / self.widest)

    def per_tensor(self) -> "Parameters":
        return Parameters(self.widest, self.zero_point)

    @property
    def is_wide(self) -> bool:
        return self.zero_point.itemsize > 1

    def clipped(self, x: Array) -> Array:
        """What is left of `x` within the range of the codes, without any rounding."""
        scale = self.scale.reshape(-1, *[1] * (-1 - self.axis)) if self.axis else self.scale
        ends = np.subtract(integer_range(self.zero_point.dtype), self.zero_point)
        return np.asarray(x.clip(*(end * scale for end in ends)))

    def rounded(self, x: Array) -> Array:
        """What quantizing and dequantizing makes of `x`."""
        blocks = () if self.axis is None else ((self.axis, 1),)
        codes = quantize(x.astype(FLOAT32), self.scale, self.zero_point, blocks=blocks)
        return dequantize(codes, self.scale, self.zero_point, blocks=blocks)


@dataclass(frozen=True)
class Activations:
    """How activations are quantized."""

    dtype: DType
    symmetric: bool

    def widened(self) -> "Activations":
        return replace(self, dtype=np.dtype(f"{self.dtype.kind}2"))

    def solve(self, low: Array, high: Array) -> tuple[Array, Array]:
        """A scale for each range, and the one zero point that suits them all best."""
        least, most = integer_range(self.dtype)
        below, above = np.maximum(-low, 0).astype(FLOAT64), np.maximum(high, 0).astype(FLOAT64)
        steps = most - least
        if self.symmetric:
            offset, scales = steps // 2 + 1, np.maximum(below, above) / (steps // 2)
        else:
            offset = _best_offset(below, above, 255)
            if steps > 255:  # a side with values needs codes, which half a step no longer gives
                offset = int(np.clip(offset, below.any(), 255 - above.any())) * (steps // 255)
            scales = _scales(below, above, np.asarray(offset), steps)
        if self.dtype.itemsize > 1:
            scales = scales * _HEADROOM
        return _tempered(scales).astype(FLOAT32), np.array(least + offset, self.dtype)

    def apart(self, low: Array, high: Array, axis: int) -> Parameters:
        """For channels that no layer reads, which may so be any number of times narrower."""
        sizes = np.maximum(-low, high)
        widest, zero_point = replace(self, symmetric=True).solve(
            -sizes.max()[None], sizes.max()[None]
        )
        shares = np.where(sizes > 0, np.minimum(_HEADROOM * sizes / sizes.max(), 1), 1)
        return Parameters(
            np.maximum(widest * shares, SMALLEST_SCALE, dtype=FLOAT32), zero_point, axis
        )


def _scales(below: Array, above: Array, offset: Array, steps: int) -> Array:
    """The smallest scales that hold the ranges, with `offset` codes below zero.

    A side without codes still has the half step that rounds to zero.
    """
    scales: Array = np.maximum(
        below / np.maximum(offset, 0.5), above / np.maximum(steps - offset, 0.5)
    )
    return scales


def _best_offset(below: Array, above: Array, steps: int) -> int:
    below, above = np.unique([below, above], axis=1)  # so that order and repeats do not count
    noise = np.square(_scales(below, above, np.arange(steps + 1)[:, None], steps)).sum(1)
    return int(noise.argmin())


def _tempered(scales: Array) -> Array:
    """Move each channel's scale part of the way to the widest, which also rescues dead ones.

    A channel that was narrow in the calibration data clips on new data. And once its scale is
    folded into the next layer, its weights become small beside the others and round badly.
    """
    widest = scales.max()
    if widest == 0:  # nothing but zeros was seen, which any scale holds
        return np.full_like(scales, 1 / 255)
    relative = np.maximum((scales / widest) ** _POWER, _FLOOR)
    tempered: Array = np.maximum(widest * relative, SMALLEST_SCALE)
    return tempered
