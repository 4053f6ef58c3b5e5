"""A layer's weight and bias as integers, with a scale for each output channel.

So that runtimes cannot saturate, no two neighbouring weights may add up to more than 128. That
takes a slightly wider scale than holding the largest weight does.
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from quantir.exporter.saturation import LARGEST_PAIR, pairings_of
from quantir.quantizer.planning.layers import Layer
from quantir.quantizer.rounding.compensation import round_compensated
from quantir.quantizer.rounding.parameters import SMALLEST_SCALE, Parameters
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, Array

_LARGEST_BIAS = 2.0**30
_TIES = 0.01  # so that two weights do not both round up from a half
_LIKENESS = 0.8  # the correlation that is assumed between two neighbouring pixels
_LARGEST_KERNEL = 1 << 10  # taps


class WeightRange(Enum):
    SAFE = auto()
    FULL = auto()
    SEVEN_BITS = auto()
    FULL_SEVEN_BITS = auto()


class IntegerWeight(NamedTuple):
    codes: Array
    scale: Array
    """For each output channel. The bias's is this times the input's scale."""

    def real(self, layer: Layer) -> Array:
        return np.asarray(self.codes * layer.along_outputs(self.scale))


def quantize_weight(
    layer: Layer, source: Parameters | None, allowed: WeightRange, moments: Array | None
) -> IntegerWeight:
    """For an input that has those parameters, or is quantized as it comes.

    With the `moments` of that input, rounding compensates.
    """
    rows = layer.as_rows(_with_ratios(layer, source))
    largest = {WeightRange.SEVEN_BITS: 63, WeightRange.FULL_SEVEN_BITS: 64}.get(allowed, 127)
    pairings = pairings_of(layer.weight, layer.groups) if allowed is WeightRange.SAFE else []
    scale = np.maximum(np.abs(rows).max(1) / largest, SMALLEST_SCALE)
    for partners in pairings:
        sums = np.abs(rows + rows[:, partners])[:, partners != np.arange(len(partners))]
        scale = np.maximum(scale, sums.max(1, initial=0) / (LARGEST_PAIR - _TIES))
    if source:  # where the weights are tiny beside the bias, a finer scale would overflow its int32
        scale = np.maximum(scale, np.abs(layer.bias) / (float(source.scale) * _LARGEST_BIAS / 2))
    if layer.product is None:  # ConvTranspose's groups share the axis that has the scales
        scale = np.tile(scale.reshape(layer.groups, -1).max(0), layer.groups)
    scale = scale.astype(FLOAT32)
    steps = rows / scale[:, None]
    if moments is not None:
        codes = _compensated(steps, moments, largest, pairings)
    elif layer.product and 1 < layer.weight[0, 0].size <= _LARGEST_KERNEL:
        codes = _within_pairs(_balanced(steps, layer.weight.shape[2:], largest), pairings)
    else:
        codes = np.rint(steps)
    return IntegerWeight(layer.from_rows(codes.astype(INT8)), scale)


def _with_ratios(layer: Layer, source: Parameters | None) -> Array:
    if source is None or source.ratios is None:
        return layer.weight.astype(FLOAT32, copy=False)
    return np.asarray(layer.weight * layer.along_inputs(source.relative))


def _compensated(steps: Array, moments: Array, largest: int, pairings: list[Array]) -> Array:
    columns = np.zeros(steps.shape[::-1], FLOAT32)

    def round_column(k: int, values: Array) -> Array:
        codes = np.rint(values).clip(-largest, largest)
        for partner in (columns[partners[k]] for partners in pairings):  # zeros until it is rounded
            codes = codes.clip(-LARGEST_PAIR - partner, LARGEST_PAIR - partner)
        columns[k] = codes
        return np.asarray(codes)

    round_compensated(steps, moments, round_column)
    return columns.T


def _balanced(steps: Array, kernel: tuple[int, ...], largest: int) -> Array:
    """Neighbouring pixels are alike, so a kernel's taps can compensate without any data."""
    places = np.array(list(np.ndindex(*kernel)))
    moments = _LIKENESS ** np.linalg.norm(places - places[:, None], axis=-1)
    kernels = steps.reshape(len(steps), len(places), -1).swapaxes(1, 2)
    codes = _compensated(kernels.reshape(-1, len(places)), moments, largest, [])
    return codes.reshape(kernels.shape).swapaxes(1, 2).reshape(steps.shape)


def _within_pairs(codes: Array, pairings: list[Array]) -> Array:
    """Where compensation has taken a pair past the limit, its second weight gives way."""
    for partners in pairings:
        second = partners < np.arange(len(partners))
        first = codes[:, partners[second]]
        codes[:, second] = codes[:, second].clip(-LARGEST_PAIR - first, LARGEST_PAIR - first)
    return codes


def quantize_bias(
    layer: Layer, weight: IntegerWeight, source: Parameters, mean: Array | None
) -> Array:
    """With the `mean` of each input channel, it cancels the mean error of rounding the weight."""
    bias = layer.bias
    if mean is not None:
        error = weight.real(layer) - _with_ratios(layer, source)
        shifts = error * layer.along_inputs((mean / source.relative).astype(FLOAT32))
        bias = bias - shifts.reshape(len(shifts), -1).sum(1, FLOAT64)
    codes = np.rint(bias / (weight.scale.astype(FLOAT64) * float(source.scale)))
    return np.asarray(codes.clip(-_LARGEST_BIAS, _LARGEST_BIAS), INT32)


def quantize_table(table: Array) -> tuple[Array, Array]:
    """An embedding table with a scale for each column, which any choice of rows keeps."""
    largest = np.abs(table).max(0).astype(FLOAT64)
    scale = np.maximum(largest / 127, SMALLEST_SCALE).astype(FLOAT32)
    return np.rint(table / scale).astype(INT8), scale
