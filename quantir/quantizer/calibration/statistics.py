"""What calibration remembers of a tensor. It has a fixed size, and two of them merge exactly."""

from dataclasses import dataclass

import numpy as np

from quantir.quantizer.calibration import clipping
from quantir.quantizer.calibration.histogram import Histogram
from quantir.quantizer.calibration.ranges import Range
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import FLOAT64, Array

METHODS = ("minmax", "percentile", "entropy", "mse")
NO_SHARE = 30
"""A softmax gives nothing to a score that is so far below the greatest of its row."""
FILL_LEVEL = -5000.0
"""A row with nothing above this is masked entirely."""
_PERCENTILE = 99.999
_TENSOR_BINS = 4096
_CHANNEL_BINS = 1024
_ROWS_AT_ONCE = 128  # so that the searches' tables stay in the processor's cache
_FRACTION_BITS = 100


@dataclass(frozen=True)
class Method:
    name: str
    symmetric: bool
    percentile: float | None

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}, not {self.name!r}")
        if self.percentile is None:
            return
        if not (isinstance(self.percentile, int | float) and 50 < self.percentile <= 100):
            raise InputError(f"percentile must be above 50 and up to 100, not {self.percentile!r}")
        if self.name != "percentile":
            raise InputError(f"percentile belongs to the method 'percentile', not {self.name!r}")

    def edges(self, bins: clipping.Bins) -> clipping.Edges:
        if self.name == "percentile":
            tails = 1 - (self.percentile or _PERCENTILE) / 100
            shares = (0, tails) if self.symmetric else (tails / 2, tails / 2)
            return clipping.by_percentile(bins, *shares)
        return (clipping.by_entropy if self.name == "entropy" else clipping.by_squared_error)(bins)


@dataclass(frozen=True)
class Masked:
    """A tensor that may hold a mask."""

    axes: tuple[int, ...]
    """Those of the softmaxes that read it."""
    sign: int
    """-1 if it is subtracted from the scores, so that high values mask."""
    fill_level: float

    def hidden(self, tensor: Array) -> Array:
        """With 0 for what is masked. Only a softmax's input tells, so others keep just one side."""
        masked = tensor * self.sign < 0 if not self.axes else np.True_
        for axis in self.axes:
            greatest = tensor.max(axis, keepdims=True)
            masked = masked & ((tensor < greatest - NO_SHARE) | (greatest < self.fill_level))
        return np.where(masked, 0, tensor)


@dataclass(frozen=True)
class Probe:
    """How to look at one tensor."""

    axis: int | None
    """The channel axis, counted from the end."""
    per_channel: bool
    masked: Masked | None = None
    hides_mask: bool = True
    """Otherwise the range has the mask in it, and the ends without it are kept beside that."""
    drops_nan: bool = False
    """Whether the model replaces each NaN by 0."""

    def rows(self, tensor: Array) -> Array:
        """A row of values for each channel."""
        if self.masked and self.hides_mask:
            tensor = self.masked.hidden(tensor)
        if self.drops_nan:
            tensor = np.nan_to_num(tensor)
        if self.axis is None:
            return tensor.reshape(1, -1)
        if -self.axis > tensor.ndim:
            raise InputError(f"has rank {tensor.ndim}, and so no axis {self.axis}")
        return np.moveaxis(tensor, self.axis, 0).reshape(tensor.shape[self.axis], -1)


class Statistics:
    def __init__(self, probe: Probe, method: Method, channels: int) -> None:
        self.probe, self.method = probe, method
        self.low: Array = np.full(channels, np.inf)
        self.high: Array = np.full(channels, -np.inf)
        self.count = 0
        self.unmasked: Array | None = None
        self.sums = np.zeros(channels, object)
        """Python integers in fixed point, because a float sum depends on its order."""
        shape = (channels, _CHANNEL_BINS) if probe.per_channel else (1, _TENSOR_BINS)
        self.histogram = None if method.name == "minmax" else Histogram(*shape)

    def add(self, rows: Array) -> None:
        low, high = rows.min(1), rows.max(1)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise InputError(f"holds {'NaN' if np.isnan(low).any() else 'infinity'}")
        sums = np.frompyfunc(int, 1, 1)(np.ldexp(rows.sum(1, FLOAT64), _FRACTION_BITS))
        self._include(low, high, sums, rows.shape[1])
        if self.histogram is not None:
            values = np.abs(rows) if self.method.symmetric else rows
            self.histogram.add(values if self.probe.per_channel else values.ravel("K")[None])

    def add_unmasked(self, values: Array) -> None:
        known = np.zeros(2) if self.unmasked is None else self.unmasked
        self.unmasked = np.array([min(known[0], values.min()), max(known[1], values.max())])

    def merge(self, other: "Statistics") -> None:
        if other.unmasked is not None:
            self.add_unmasked(other.unmasked)
        self._include(other.low, other.high, other.sums, other.count)
        if self.histogram is not None and other.histogram is not None:
            self.histogram.merge(other.histogram)

    def _include(self, low: Array, high: Array, sums: Array, count: int) -> None:
        if len(low) != len(self.low):
            raise InputError(f"has {len(low)} channels, but had {len(self.low)} in another batch")
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.sums += sums
        self.count += count

    def range(self) -> Range:
        low, high = self.low, self.high
        if not self.probe.per_channel:
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        if self.method.symmetric:
            low, high = np.zeros_like(low), np.maximum(np.abs(low), np.abs(high))
        if self.histogram is not None:
            low, high = (np.clip(end, low, high) for end in self._clipped(self.histogram))
        if self.method.symmetric:
            low = -high
        if (axis := self.probe.axis) is None:
            return Range(low[0], high[0], unmasked=self.unmasked)
        mean = np.ldexp(self.sums.astype(FLOAT64), -_FRACTION_BITS) / self.count
        if self.probe.per_channel:
            return Range(low, high, axis, mean, unmasked=self.unmasked)
        extremes = np.stack([self.low, self.high])
        return Range(low[0], high[0], axis, mean, extremes, unmasked=self.unmasked)

    def _clipped(self, histogram: Histogram) -> list[Array]:
        steps = 127 if self.method.symmetric else 255  # magnitudes have half of the codes
        parts = []
        for start in range(0, len(histogram.counts), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            counts, zeros = histogram.counts[rows], histogram.zeros[rows]
            parts.append(
                self.method.edges(clipping.Bins(counts, zeros, -histogram.first[rows], steps))
            )
        return [histogram.value_at(np.concatenate(edges)) for edges in zip(*parts, strict=True)]
