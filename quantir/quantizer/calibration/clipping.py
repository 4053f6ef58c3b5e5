"""The calibration methods that trade clipping of rare values for a finer step.

Each takes rows of histogram counts, and returns for each row the bin edges to clip at.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from quantir.runtime.ir.dtypes import FLOAT64, INT64, Array

Edges: TypeAlias = tuple[Array, Array]
_CANDIDATES = np.geomspace(1, 1 / 32, 64)  # fractions of the observed extreme, 5.5% apart
_MOST_ERROR = 3  # times that of the whole range


@dataclass(frozen=True)
class Bins:
    counts: Array
    zeros: Array
    origin: Array
    """The edge that stands for zero."""
    steps: int
    """How many quantization steps the range will be cut into."""

    def occupied(self) -> Edges:
        """The edges around zero and everything that was counted."""
        filled = self.counts > 0
        end = filled.shape[1] - filled[:, ::-1].argmax(1)
        end = np.where(filled.any(1), end, self.origin)
        return np.minimum(filled.argmax(1), self.origin), np.maximum(end, self.origin)


def by_percentile(bins: Bins, below: float, above: float) -> Edges:
    """Leave out at most the fraction `below` of the values at the bottom, `above` at the top."""
    counts = bins.counts.copy()
    counts[np.arange(len(counts)), bins.origin] += bins.zeros
    running = counts.cumsum(1)
    total = running[:, -1:]
    return (running <= below * total).sum(1), (total - running > above * total).sum(1) + 1


def by_squared_error(bins: Bins) -> Edges:
    """The least sum of squared errors: step² / 12 inside the range, and the distance outside."""
    return _search(bins, _squared_error(bins), rounds=2)


def _squared_error(bins: Bins) -> Callable[[Array, Array], Array]:
    centers = np.arange(bins.counts.shape[1]) + 0.5
    moments = [_running(bins.counts * centers**power) for power in range(3)]

    def error(low: Array, high: Array) -> Array:
        below = [_at(moment, low) for moment in moments]
        above = [moment[:, -1] - _at(moment, high) for moment in moments]
        inside = moments[0][:, -1] - below[0] - above[0]
        total: Array = inside * ((high - low) / bins.steps) ** 2 / 12
        for edge, (count, sums, squares) in ((low, below), (high, above)):
            total += squares - 2 * edge * sums + edge**2 * count
        return total

    return error


def by_entropy(bins: Bins) -> Edges:
    """The least Kullback-Leibler divergence between the clipped and the quantized distribution.

    The clipped one has the outliers in its end bins. The quantized one lacks them, and spreads
    each step's count evenly over the bins in that step that are not empty.

    The divergence counts clipped values but not how far they move, and so would cut off the few
    large ones that a transformer depends on. So no range may add much to the squared error.
    """
    counts = bins.counts.astype(FLOAT64)
    mass, filled, information = map(_running, (counts, counts > 0, _x_log(counts, counts)))
    fractions = np.linspace(0, 1, bins.steps + 1)
    first, last = bins.occupied()
    error = _squared_error(bins)
    allowed = _MOST_ERROR * error(first, last)

    def divergence(low: Array, high: Array) -> Array:
        edges = low[:, None] + np.rint((high - low)[:, None] * fractions).astype(INT64)
        in_step, width = (np.diff(np.take_along_axis(x, edges, 1)) for x in (mass, filled))
        density = np.maximum(in_step, 1e-3) / np.maximum(width, 1)  # no step may be impossible
        total = _at(information, high) - _at(information, low) - _x_log(in_step, density).sum(1)
        for outliers, end, step in (
            (_at(mass, low), _at(counts, low), 0),
            (mass[:, -1] - _at(mass, high), _at(counts, high - 1), -1),
        ):
            total += _x_log(end + outliers, end + outliers) - _x_log(end, end)
            total -= _x_log(outliers, density[:, step])
        # With less than a bin to a step, the histogram cannot show what quantizing loses.
        resolved = high - low >= np.minimum(bins.steps, last - first)
        return np.where(resolved & (error(low, high) <= allowed), total, np.inf)

    return _search(bins, divergence, rounds=1)


def _search(bins: Bins, cost: Callable[[Array, Array], Array], rounds: int) -> Edges:
    """Move one end at a time to its cheapest candidate. Ties go to the wider range."""
    extremes = bins.occupied()
    best = list(extremes)
    for side in (1, 0) * rounds:
        reach = extremes[side] - bins.origin
        if reach.any():
            options = bins.origin + np.rint(_CANDIDATES[:, None] * reach).astype(INT64)
            costs = [cost(best[0], edge) if side else cost(edge, best[1]) for edge in options]
            best[side] = _at(options.T, np.argmin(costs, axis=0))
    return best[0], best[1]


def _running(terms: Array) -> Array:
    """The sum of what lies before each edge."""
    return np.pad(terms.cumsum(1, FLOAT64), [(0, 0), (1, 0)])


def _at(table: Array, columns: Array) -> Array:
    picked: Array = table[np.arange(len(table)), columns]
    return picked


def _x_log(x: Array, y: Array) -> Array:
    """x log y, which is 0 where x is."""
    product: Array = x * np.log(np.where(x > 0, y, 1))
    return product
