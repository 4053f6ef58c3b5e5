"""Measures what noise each way of quantizing a tensor would give the outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.tuning.gradients import Gradients
from quantir.runtime.ir.dtypes import FLOAT32, INT64, Array

_LEAST, _MOST, _STEPS = 5, 20, 10
FACTORS = np.arange(_LEAST, _MOST + 1) / _STEPS
"""What each end of a range may be multiplied by."""
_MARGIN = 1.2  # few samples show less clipping than many will


class Candidate(NamedTuple):
    low: float
    high: float
    ratios: Array | None
    steps: int


@dataclass
class Effect:
    """Of one tensor, summed over batches. Each noise is a share of the outputs' signal."""

    rounding: Array
    """For each candidate."""
    clipping: Array
    """For each candidate, at its low end and at its high one, for each of the factors."""
    gain: Array
    """For each channel, the noise that errors of variance 1 in it give."""
    squares: Array
    """For each channel, the sum of its values' squares."""
    size: int

    def add(self, other: Self) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Effects:
    """`axes` has the channel axis of each tensor to look at, or None."""

    model: Gradients
    axes: Mapping[str, int | None]
    candidates: Mapping[str, Sequence[Candidate]] = field(default_factory=dict)

    def measure(self, batch: Batch) -> dict[str, Effect]:
        found: dict[str, Effect] = {}

        def look(name: str, x: Array, gradient: Array) -> None:
            if name in self.axes and np.isfinite(gradient.sum()):
                found[name] = _effect(x, gradient, self.axes[name], self.candidates.get(name, ()))

        self.model.run(batch, look)
        return found


def _effect(x: Array, gradient: Array, axis: int | None, candidates: Iterable[Candidate]) -> Effect:
    """Errors within a channel may add up, as when it is clipped or rounds to zero all over."""
    size = x.shape[axis] if axis else 1
    x, gradient = (
        np.ascontiguousarray(np.moveaxis(each, axis, -1) if axis else each).reshape(-1, size)
        for each in (x, gradient)
    )
    rounding, clipping = [], []
    for low, high, ratios, steps in candidates:
        step = np.asarray((high - low) / steps * (np.ones(size) if ratios is None else ratios))
        codes = x * np.divide(1, step, np.zeros(size), where=step > 0).astype(FLOAT32)
        errors = gradient * (np.rint(codes) - codes)
        apart = np.einsum("ij,ij->j", errors, errors)  # steadier, but as if they were independent
        rounding.append(((np.square(errors.sum(0)) + apart) / 2 if axis else apart) @ step**2)
        ends = (end * steps / (high - low or 1) / _MARGIN for end in (low, high))
        clipping.append([_clipping(codes, gradient, end) @ np.square(step) for end in ends])
    gain, squares = (np.einsum("ij,ij->j", each, each, dtype=float) for each in (gradient, x))
    return Effect(np.array(rounding), np.array(clipping), gain, squares, x.size)


def _clipping(codes: Array, gradient: Array, end: float) -> Array:
    """The noise from each channel, for each factor of one end. An end of 0 has no choice."""
    size, count = codes.shape[1], len(FACTORS)
    if not end:
        return np.zeros((count, size))
    nearest = end * FACTORS[0]
    beyond = np.flatnonzero(codes > nearest if end > 0 else codes < nearest)
    shares, weights = codes.ravel()[beyond] / FLOAT32.type(end), gradient.ravel()[beyond]
    bins = (shares * _STEPS - _LEAST).clip(0, count - 1).astype(INT64) * size + beyond % size
    mass, moment = (
        np.bincount(bins, terms, count * size).reshape(count, size)[::-1].cumsum(0)[::-1]
        for terms in (weights, weights * shares)
    )
    return np.asarray(np.square((moment - FACTORS[:, None] * mass) * end))
